"""Converts detections to COCO results and YOLO labels."""

from collections.abc import Mapping

import numpy as np

from yolo4.data.coco_json import CocoDetection
from yolo4.data.dataset import CocoId
from yolo4.structures.detections import Detections


def convert_to_coco(
    detections: Detections, image_id: CocoId, file_name: str, category_ids: Mapping[str, CocoId]
) -> list[CocoDetection]:
    """Return the rows of a COCO results file, for the classes in `category_ids`."""
    boxes = detections.boxes.astype(np.float64).round(3)
    boxes[:, 2:] = (boxes[:, 2:] - boxes[:, :2]).round(3)
    scores = detections.scores.astype(np.float64).round(7).tolist()
    return [
        CocoDetection(
            image_id, category_ids[name], tuple(box), score, file_name, name, detections.frame
        )
        for name, box, score in zip(detections.names, boxes.tolist(), scores, strict=True)
        if name in category_ids
    ]


def format_yolo_labels(detections: Detections, width: int, height: int) -> str:
    """Return the text of a YOLO label file, for an image of `width` by `height` pixels."""
    top_left, bottom_right = np.hsplit(detections.boxes / (width, height, width, height), 2)
    boxes = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
    rows = zip(detections.labels, boxes, strict=True)
    return "".join(f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)
