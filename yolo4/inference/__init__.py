"""Runs a model on images and videos, and writes its detections."""
