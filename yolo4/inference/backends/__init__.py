"""Runtimes that execute a model on a batch of images."""
