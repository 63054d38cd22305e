"""Normalizes the COCO variants of labeling tools while a label file is decoded."""

import math
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from yolo4.data.coco_json import Box, CocoAnnotation, CocoGroundTruth, CocoImage, read_labels
from yolo4.data.readers.rotated_boxes import enclose_rotated_box

_NULL = msgspec.Raw(b"null")


class _Image(CocoImage, gc=False):
    coco_url: Any = None

    def __post_init__(self) -> None:
        if not self.file_name and isinstance(self.coco_url, str):  # LVIS
            self.file_name = unquote(urlsplit(self.coco_url).path).lstrip("/")


class _Annotation(CocoAnnotation, gc=False):
    bbox: tuple[float, ...] | None = None  # type: ignore[assignment]
    segmentation: msgspec.Raw = _NULL  # decoded only if bbox is empty
    attributes: Any = None

    def __post_init__(self) -> None:
        """Normalize `bbox`. msgspec adds the annotation's index to a ValueError's message."""
        if self.bbox and len(self.bbox) != 4:
            raise ValueError(f"bbox has {len(self.bbox)} values; expected 4")
        if not self.bbox or not any(self.bbox):
            self.bbox = _enclose_polygons(self.segmentation) or self.bbox
            if not self.bbox:
                raise ValueError("bbox is empty, and segmentation has no polygon")
        elif self.attributes and (degrees := _parse_rotation(self.attributes)):
            x, y, width, height = self.bbox
            self.bbox = enclose_rotated_box(x, y, width, height, degrees)
        self.segmentation = _NULL  # a Raw keeps the file's bytes in memory
        self.attributes = None


class _GroundTruth(CocoGroundTruth):
    images: list[_Image]  # type: ignore[assignment]
    annotations: list[_Annotation] = []  # type: ignore[assignment]  # noqa: RUF012


def read_normalized_labels(path: Path) -> CocoGroundTruth:
    """Return labels in which `coco_url`, polygons and rotations are file names and boxes."""
    return read_labels(path, _GroundTruth)


def _parse_rotation(attributes: Any) -> float:
    value = attributes.get("rotation") if isinstance(attributes, dict) else None
    try:
        if math.isfinite(degrees := float(value or 0)):
            return degrees
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"attributes.rotation is {str(value)[:40]!r}; expected a number of degrees")


def _enclose_polygons(segmentation: msgspec.Raw) -> Box | None:
    """Return the xywh bounding box of a polygon or a list of polygons, and otherwise None."""
    try:
        items = msgspec.json.decode(segmentation, type=list[list[float] | float])
    except msgspec.ValidationError:
        return None
    values = [value for item in items for value in (item if isinstance(item, list) else [item])]
    if not values or len(values) % 2:
        return None
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
