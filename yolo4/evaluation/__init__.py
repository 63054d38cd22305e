"""COCO statistics and error analysis."""
