"""The fast paths for NVIDIA GPUs. Each module launches the Triton kernels in its namesake under `kernels`."""
