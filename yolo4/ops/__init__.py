"""Stateless tensor functions on float32 xyxy boxes."""
