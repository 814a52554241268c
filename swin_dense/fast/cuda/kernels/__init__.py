"""Triton kernels, imported when they are first launched. None is compiled again for a new image or batch size."""
