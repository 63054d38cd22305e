"""Triton kernels and CUDA graph capture. Each kernel has a PyTorch or OpenCV reference."""
