"""Trained models as functions from images to results, in PyTorch or exported."""
