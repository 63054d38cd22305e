"""Writes a model for other programs, and verifies the written files."""
