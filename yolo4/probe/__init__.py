"""Verifies and times an acceleration in a subprocess, before a run relies on it."""
