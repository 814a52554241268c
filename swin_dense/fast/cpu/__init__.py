"""The fast paths for a CPU."""
