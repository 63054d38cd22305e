"""A transform of rendered samples."""

import numpy as np


def invert_colors(
    image: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    return (255 - image if rng.random() < 0.5 else image), boxes
