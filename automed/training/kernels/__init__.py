"""Faster implementations of PyTorch operations, and CUDA graph capture."""
