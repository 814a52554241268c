"""Fast paths for any accelerator, in PyTorch alone. They take few operators and seldom wait for the device."""
