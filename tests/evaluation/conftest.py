from pathlib import Path

import pytest

from yolo4.data.coco_json import CocoDetection
from yolo4.data.dataset import ImageInfo, make_split


@pytest.fixture(scope="session")
def classes():
    return ["a", "b"]


@pytest.fixture(scope="session")
def build_case(classes):
    """A function that returns a split of two images, and detections in COCO's format.

    It takes objects as (image, label, x1, y1, x2, y2, is_difficult), and detections as
    (image, label, x1, y1, x2, y2, score).
    """

    def build(objects, detections):
        images = [ImageInfo(Path(f"{index}.jpg"), 4000, 4000) for index in range(2)]
        split = make_split(images, [(*row, 0) for row in objects])
        return split, [
            CocoDetection(image + 1, label, (x1, y1, x2 - x1, y2 - y1), score, None, classes[label])
            for image, label, x1, y1, x2, y2, score in detections
        ]

    return build
