"""A synthetic data set of geometric shapes, for the demo and for tests."""

from pathlib import Path

import cv2
import numpy as np

CLASSES = ("disc", "square", "triangle")
IMAGE_SIZE = 256
GRID_SIZE = 3  # each shape is inside its own grid cell, so that shapes never overlap


def generate_shapes(directory: Path, image_count: int) -> Path:
    """Write a YOLO data set into `directory`, and return `directory`.

    It has `image_count` training images, and a fifth as many validation images.
    """
    rng = np.random.default_rng(0)
    for split_name, split_size in (("train", image_count), ("val", max(1, image_count // 5))):
        image_directory = directory / split_name / "images"
        label_directory = directory / split_name / "labels"
        image_directory.mkdir(parents=True, exist_ok=True)
        label_directory.mkdir(exist_ok=True)
        for index in range(split_size):
            image, label_lines = _generate_sample(rng)
            _, encoded = cv2.imencode(".jpg", image)
            (image_directory / f"{index:05}.jpg").write_bytes(encoded.tobytes())
            (label_directory / f"{index:05}.txt").write_text("".join(label_lines))
    (directory / "data.yaml").write_text(
        f"train: train/images\nval: val/images\nnames: [{', '.join(CLASSES)}]\n"
    )
    return directory


def _generate_sample(rng: np.random.Generator) -> tuple[np.ndarray, list[str]]:
    """Return an image and the lines of its label file."""
    background = rng.integers(0, 110, (5, 5, 3), dtype=np.uint8)
    image = cv2.resize(background, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    cell_size = IMAGE_SIZE // GRID_SIZE
    label_lines = []
    for cell_index in rng.choice(GRID_SIZE**2, rng.integers(1, 6), replace=False).tolist():
        label = int(rng.integers(len(CLASSES)))
        radius = int(rng.integers(14, cell_size // 2))
        cell_origin = np.array(divmod(cell_index, GRID_SIZE)) * cell_size
        x, y = (cell_origin + rng.integers(radius, cell_size - radius, 2)).tolist()
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        color = rng.permutation([255, *rng.integers(60, 256, 2)]).tolist()
        match CLASSES[label]:
            case "disc":
                cv2.circle(image, (x, y), radius, color, cv2.FILLED)
            case "square":
                cv2.rectangle(image, (left, top), (right, bottom), color, cv2.FILLED)
            case "triangle":
                cv2.fillPoly(image, [np.array([(left, bottom), (right, bottom), (x, top)])], color)
        box = np.array([x + 0.5, y + 0.5, 2 * radius + 1, 2 * radius + 1]) / IMAGE_SIZE
        label_lines.append(f"{label} {' '.join(f'{value:.6f}' for value in box)}\n")
    return image, label_lines
