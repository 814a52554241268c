"""One argument parser per command. Heavy imports happen after parsing."""
