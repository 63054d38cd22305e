"""Reads and writes weights and checkpoints."""
