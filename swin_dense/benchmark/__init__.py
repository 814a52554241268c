"""Timing swin_dense beside other implementations. The only package that uses mmdet and mmseg together."""
