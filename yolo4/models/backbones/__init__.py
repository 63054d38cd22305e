"""Backbones: from images to feature maps of increasing stride."""
