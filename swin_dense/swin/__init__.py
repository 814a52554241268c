"""The Swin Transformer (Liu et al., ICCV 2021) in plain PyTorch. Parameters keep the official names."""
