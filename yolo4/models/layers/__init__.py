"""Convolutions, residual blocks, attention and context blocks."""
