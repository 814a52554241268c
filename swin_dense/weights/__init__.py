"""Finding, reading and fitting checkpoints."""
