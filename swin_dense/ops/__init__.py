"""The reference arithmetic: plain functions of tensors, for any device.

Shapes use B for images, H and W for rows and columns, C for channels, M for a window's side, N = M * M for its tokens,
and R for regions of interest.
"""
