"""CVAT's rotated boxes: an unrotated box, and an angle about its center."""

import math


def enclose_rotated_box(
    x: float, y: float, width: float, height: float, degrees: float
) -> tuple[float, float, float, float]:
    """Return x, y, width and height of the axis-aligned box around the rotated box."""
    angle = math.radians(degrees)
    # Rounding makes multiples of 90 degrees exact.
    cosine = round(abs(math.cos(angle)), 12)
    sine = round(abs(math.sin(angle)), 12)
    new_width = width * cosine + height * sine
    new_height = width * sine + height * cosine
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height
