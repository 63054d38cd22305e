"""The detections of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from yolo4.visualization.drawing import draw_boxes


@dataclass(frozen=True, eq=False)
class Detections:
    """The N detections of one image, by descending score.

    Attributes:
        boxes: [N, 4] float32 xyxy in the original image's pixels.
        scores: [N] confidences in 0..1.
        labels: [N] indices into `classes`.
        classes: All of the model's class names.
        path: The source file, or None for an image in memory.
        frame: The index from 0 in a video or a multi-page image, or None.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: Sequence[str] = field(repr=False)
    path: Path | None = None
    frame: int | None = None

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels.tolist()]

    def draw(self, image: np.ndarray) -> Image.Image:
        """Return a copy of the [H, W, 3] uint8 RGB source `image`, with boxes and captions."""
        pairs = zip(self.names, self.scores, strict=True)
        captions = [f"{name} {score:.2f}" for name, score in pairs]
        return draw_boxes(image, self.boxes, self.labels.tolist(), captions)
