"""Pictures and pages, from plain arrays and dicts."""
