"""Training with one process per device: collectives, and process group setup."""
