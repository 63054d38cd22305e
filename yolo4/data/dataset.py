"""The in-memory form of a data set, which is the same for every file format."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo4.data.issues import MAX_EXAMPLES, IssueCollector
from yolo4.errors import UserError

CocoId = int | str
MIN_BOX_SIZE = 1e-6  # pixels
CLIP_TOLERANCE = 0.05  # pixels; a smaller overhang is a rounding error, and is not reported


class ImageInfo(NamedTuple):
    """An image file, and its size after applying the EXIF orientation."""

    path: Path
    width: int
    height: int
    file_name: str = ""  # identifies the image in results
    id: CocoId = ""


@dataclass(frozen=True)
class DatasetSplit:
    """The images of a split, and their N objects in flat arrays that are ordered by image."""

    images: list[ImageInfo]
    image_indices: np.ndarray  # [N] index of each object's image
    boxes: np.ndarray  # [N, 4] xyxy in original pixels; float64, so that evaluation is exact
    labels: np.ndarray  # [N] index into the data set's classes
    crowd: np.ndarray  # [N] true for a crowd region or a difficult object, which is ignored
    areas: np.ndarray  # [N] assigns each object to COCO's small, medium or large range
    category_ids: dict[str, CocoId] = field(default_factory=dict)  # of a COCO file, by class name
    duplicate_count: int = 0  # the number of boxes that were dropped as exact duplicates

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def sizes(self) -> np.ndarray:
        """[image_count, 2] width and height."""
        return _stack_image_sizes(self.images)

    @property
    def has_crowd_regions(self) -> bool:
        """Whether `crowd` marks COCO's crowd regions, and not VOC's difficult objects."""
        return bool(self.category_ids)

    def subset(self, indices: Sequence[int]) -> "DatasetSplit":
        """Return a split of the images at the distinct `indices`, in their original order."""
        image_mask = np.zeros(len(self), bool)
        image_mask[list(indices)] = True
        object_mask = image_mask[self.image_indices]
        new_indices = image_mask.cumsum() - 1
        return replace(
            self,
            images=list(compress(self.images, image_mask)),
            image_indices=new_indices[self.image_indices[object_mask]],
            boxes=self.boxes[object_mask],
            labels=self.labels[object_mask],
            crowd=self.crowd[object_mask],
            areas=self.areas[object_mask],
        )


class BoxAnnotation(NamedTuple):
    """One box as a reader parses it, in pixels, before it is clipped to its image."""

    image_index: int
    label: int
    x1: float
    y1: float
    x2: float
    y2: float
    crowd: bool = False
    area: float = np.nan  # defaults to the area of the clipped box


def make_split(
    images: list[ImageInfo],
    annotations: Iterable[Sequence[float]],
    issues: IssueCollector | None = None,
) -> DatasetSplit:
    """Build a split. Boxes are clipped to their images, and empty or duplicate ones are dropped.

    Args:
        images: If they have no `file_name`, they get a unique one, and ids from 1.
        annotations: Rows with all the fields of `BoxAnnotation`, in any order of images.
        issues: Receives the boxes that were clipped or dropped.
    """
    table = np.fromiter(chain.from_iterable(annotations), np.float64)
    table = table.reshape(-1, len(BoxAnnotation._fields))
    table = table[table[:, 0].argsort(kind="stable")]
    image_indices = table[:, 0].astype(np.int64)
    labels = table[:, 1].astype(np.int64)
    unclipped_boxes = table[:, 2:6]
    is_crowd = table[:, 6] > 0
    recorded_areas = table[:, 7]

    boxes = unclipped_boxes.clip(0, np.tile(_stack_image_sizes(images), 2)[image_indices])
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    box_areas = box_sizes.prod(1)
    is_empty = (box_sizes < MIN_BOX_SIZE).any(1)
    is_duplicate = _find_duplicate_rows(table[:, :7]) & ~is_empty  # regardless of the area
    keep_mask = ~is_empty & ~is_duplicate
    if issues is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            unclipped_areas = (unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]).prod(1)
        is_mostly_outside = keep_mask & (box_areas < unclipped_areas / 2)
        is_clipped = keep_mask & (np.abs(boxes - unclipped_boxes) > CLIP_TOLERANCE).any(1)
        masks = {
            "empty_box": is_empty,
            "repeated_box": is_duplicate,
            "far_box": is_mostly_outside,
            "clipped_box": is_clipped & ~is_mostly_outside,
        }
        for kind, mask in masks.items():
            examples = [
                _format_box(images[image_indices[row]], unclipped_boxes[row])
                for row in np.flatnonzero(mask)[:MAX_EXAMPLES]
            ]
            issues.add(kind, *examples, count=int(mask.sum()))
    if images and not images[0].file_name:
        images = _assign_names_and_ids(images)
    return DatasetSplit(
        images=images,
        image_indices=image_indices[keep_mask],
        boxes=boxes[keep_mask],
        labels=labels[keep_mask],
        crowd=is_crowd[keep_mask],
        areas=np.where(recorded_areas > 0, recorded_areas, box_areas)[keep_mask],
        duplicate_count=int(is_duplicate.sum()),
    )


def make_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return the file names or, if any two are equal, the paths below their common directory."""
    names = [path.name for path in paths]
    if max(Counter(names).values(), default=1) == 1 or len(set(paths)) == 1:
        return names
    absolute_paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    common_directory = os.path.commonpath([path.parent for path in absolute_paths])
    return [path.relative_to(common_directory).as_posix() for path in absolute_paths]


def _stack_image_sizes(images: list[ImageInfo]) -> np.ndarray:
    return np.array([(image.width, image.height) for image in images]).reshape(-1, 2)


def _format_box(image: ImageInfo, box: np.ndarray) -> str:
    coordinates = ", ".join(f"{value:.5g}" for value in box)
    return f"{image.path}, the box {coordinates}"


def _assign_names_and_ids(images: list[ImageInfo]) -> list[ImageInfo]:
    names = make_unique_names([image.path for image in images])
    return [
        ImageInfo(image.path, image.width, image.height, name, image_id)
        for image_id, (image, name) in enumerate(zip(images, names, strict=True), 1)
    ]


def _find_duplicate_rows(table: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that equal an earlier row.

    Sorting by the first column and a weighted sum of the others makes equal rows adjacent.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        sort_keys = (table[:, 1:] * math.pi ** -np.arange(table.shape[1] - 1)).sum(1)
    order = np.lexsort((sort_keys, table[:, 0]))
    sorted_table = table[order]
    is_duplicate = np.zeros(len(table), bool)
    is_duplicate[order[1:]] = (sorted_table[1:] == sorted_table[:-1]).all(1)
    return is_duplicate


@dataclass(frozen=True)
class DetectionDataset:
    """The class names and the splits of a data set."""

    source: Path  # its directory, data set config file or archive
    classes: list[str]
    splits: dict[str, DatasetSplit]  # any of train, val and test

    def get_split(self, name: str) -> DatasetSplit:
        """Return the split `name`, or raise a UserError that lists the existing ones."""
        if name not in self.splits:
            raise UserError(f"{self.source} has no {name} split, only {', '.join(self.splits)}.")
        return self.splits[name]

    @cached_property
    def directories(self) -> set[Path]:
        """The directories of the data set, into which no output may be written."""
        directories = {
            image.path.parent for split in self.splits.values() for image in split.images
        }
        if self.source.is_dir():
            directories.add(self.source)
        return directories

    def with_classes(self, classes: list[str]) -> "DetectionDataset":
        """Return a copy whose labels index `classes`, which must contain all of `self.classes`."""
        new_labels = np.array([classes.index(name) for name in self.classes])
        splits = {
            name: replace(split, labels=new_labels[split.labels])
            for name, split in self.splits.items()
        }
        return replace(self, classes=classes, splits=splits)
