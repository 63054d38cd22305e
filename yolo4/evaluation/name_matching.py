"""Matches each detection to an image and a category of the ground truth, by name or by id."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from yolo4.data.classes import make_placeholder_names, match_classes
from yolo4.data.coco_json import CocoDetection, CocoGroundTruth, add_id_aliases
from yolo4.data.dataset import CocoId
from yolo4.errors import UserError

UNKNOWN = 0  # the number of an image or a category that is not in the ground truth


def get_column(rows: list, field: str) -> Iterator[Any]:
    """Iterate over one field of `rows`."""
    return map(attrgetter(field), rows)


def match_images(
    ground_truth: CocoGroundTruth,
    detections: list[CocoDetection],
    numbers: dict[CocoId, int],
    source: str,
) -> np.ndarray:
    """Return each detection's value in `numbers`. A `file_name` may omit leading directories."""
    names = {image.id: image.file_name for image in ground_truth.images}
    if not _requires_names(detections, "file_name", "image_id", names):
        result = _look_up_ids(detections, "image_id", numbers)
        field = "image_id"
    else:
        _check_single_frames(detections, source)
        suffix_ids = defaultdict(list)
        for image_id, name in names.items():
            parts = name.replace("\\", "/").split("/")
            for start in range(len(parts)):
                suffix_ids["/".join(parts[start:])].append(image_id)
        ids_by_name = suffix_ids | _group_ids(names)
        result = _look_up_names(detections, "file_name", "image_id", ids_by_name, numbers, source)
        field = "file_name"
    if len(indices := np.flatnonzero(result == UNKNOWN)):
        image = getattr(detections[indices[0]], field) or detections[indices[0]].image_id
        raise UserError(
            f"{source}, row {indices[0] + 1}: the image {image!r} is not in the labels."
        )
    return result


def match_categories(
    ground_truth: CocoGroundTruth,
    detections: list[CocoDetection],
    numbers: dict[CocoId, int],
    source: str,
) -> np.ndarray:
    """Return each detection's value in `numbers`, or UNKNOWN."""
    names = {category.id: category.name for category in ground_truth.categories}
    if not _requires_names(detections, "category_name", "category_id", names):
        return _look_up_ids(detections, "category_id", numbers)
    # Roboflow adds a parent category without annotations, which may repeat a class's name.
    parent_names = {category.supercategory for category in ground_truth.categories}
    annotated_ids = {annotation.category_id for annotation in ground_truth.annotations}
    ids_by_name = _group_ids(names)
    for name in parent_names & ids_by_name.keys():
        ids = ids_by_name[name]
        ids_by_name[name] = [id for id in ids if id in annotated_ids] or ids
    detected_names = {*filter(None, get_column(detections, "category_name"))}
    placeholders = make_placeholder_names(len(ids_by_name))
    model_names = placeholders if detected_names <= {*placeholders} else sorted(detected_names)
    aliases = match_classes(model_names, list(ids_by_name))
    ids_by_name |= {alias: ids_by_name[name] for alias, name in aliases.items()}
    return _look_up_names(detections, "category_name", "category_id", ids_by_name, numbers, source)


def _requires_names(
    detections: list[CocoDetection], name_field: str, id_field: str, names: dict[CocoId, str]
) -> bool:
    """Return whether both files have names, and a detection's id has another one in the labels.

    `predict` cannot know the ids of the labels. `eval` writes those ids, so its names may repeat.
    """
    if not (any(names.values()) and any(get_column(detections, name_field))):
        return False
    names_by_id = add_id_aliases(names)
    pairs = set(map(attrgetter(name_field, id_field), detections))
    return any(name and name != names_by_id.get(id) for name, id in pairs)


def _check_single_frames(detections: list[CocoDetection], source: str) -> None:
    frames: dict[str, int | None] = {}
    for index, detection in enumerate(detections):
        if (
            detection.file_name
            and frames.setdefault(detection.file_name, detection.frame) != detection.frame
        ):
            raise UserError(
                f"{source}, row {index + 1}: {detection.file_name!r} has several frames or pages, "
                "so its file_name does not identify one image."
            )


def _group_ids(names: dict[CocoId, str]) -> dict[str, list[CocoId]]:
    ids_by_name: dict[str, list[CocoId]] = {}
    for id, name in names.items():
        if name:
            ids_by_name.setdefault(name, []).append(id)
    return ids_by_name


def _look_up_ids(
    detections: list[CocoDetection], id_field: str, numbers: dict[CocoId, int]
) -> np.ndarray:
    values = map(add_id_aliases(numbers).get, get_column(detections, id_field), repeat(UNKNOWN))
    return np.fromiter(values, np.int64, len(detections))


def _look_up_names(
    detections: list[CocoDetection],
    name_field: str,
    id_field: str,
    ids_by_name: Mapping[str, list[CocoId]],
    numbers: dict[CocoId, int],
    source: str,
) -> np.ndarray:
    """Return each detection's value in `numbers`. Unnamed ones are matched by id."""
    result = _look_up_ids(detections, id_field, numbers)
    for index, name in enumerate(get_column(detections, name_field)):
        if not name:
            continue
        if len(ids := ids_by_name.get(name, [])) > 1:
            raise UserError(
                f"{source}, row {index + 1}: the {name_field} {name!r} is repeated in the labels, "
                f"with the ids {ids[0]!r} and {ids[1]!r}. Make the names unique."
            )
        result[index] = numbers[ids[0]] if ids else UNKNOWN
    return result
