"""Assigners and losses. They are batched, never read from the device, and have static shapes."""

from yolo4.losses.assigners import Assignment, resolve_conflicts

__all__ = ["Assignment", "resolve_conflicts"]
