"""Data sets: readers, the in-memory form, image decoding, augmentation and the loader."""
