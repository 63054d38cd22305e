"""Augmentations. Their parameters are sampled first, and each pixel is then rendered once."""
