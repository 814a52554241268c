"""One reader for each format that labelling tools write."""
