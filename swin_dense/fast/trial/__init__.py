"""The trial that decides which Triton kernels a card runs: those that prove right and faster on it."""
