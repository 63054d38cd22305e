"""The typed config: its schema, loading and option list. Nothing here imports torch."""
