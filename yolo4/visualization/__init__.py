"""Draws boxes and captions on images."""
