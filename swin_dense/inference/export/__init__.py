"""Writing, checking and running ONNX files. `description`, `decode` and `runtime` need no PyTorch."""
