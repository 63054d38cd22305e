"""YOLO and Darknet text labels: one normalized `class x y width height` line for each object."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from yolo4.data.dataset import DatasetSplit, DetectionDataset, ImageInfo, make_split
from yolo4.data.images import read_image_header
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.class_lists import read_name_files
from yolo4.data.readers.label_files import LabelFileIndex
from yolo4.data.readers.paths import FileListing, read_lines
from yolo4.data.readers.split_names import group_by_split
from yolo4.errors import UserError

MAX_NORMALIZED_VALUE = 1.5  # boxes may cross the image's edge; a larger value must be in pixels
TRIANGLE_FIELD_COUNT = 7
NormalizedBox = tuple[int, float, float, float, float]  # label, then xyxy from 0 to 1


def read_yolo_directory(
    root: Path, listing: FileListing, images: list[Path], issues: IssueCollector
) -> DetectionDataset:
    """Read a data set that has no config file. Directory names determine the splits.

    Raises:
        UserError: If `listing`, the files below `root`, has no class name file.
    """
    classes = read_name_files(listing)
    if not classes:
        raise UserError(
            f"{root}: found images, but no COCO .json, no VOC .xml, and no class names for YOLO "
            "labels. For those, add a data.yaml, or a classes.txt with one name on each line."
        )
    split_images = group_by_split(images, root, issues)
    splits = read_yolo_splits(split_images, range(len(classes)), issues)
    return DetectionDataset(root, classes, splits)


def read_yolo_splits(
    split_images: dict[str, list[Path]],
    class_numbers: Sequence[int],
    issues: IssueCollector,
    has_keypoints: bool = False,
) -> dict[str, DatasetSplit]:
    """Read the header and the label file of each image.

    Args:
        split_images: The image paths of each split.
        class_numbers: The numbers that the label files use, in the order of the classes.
        has_keypoints: Ignore the values after each box, which are otherwise a polygon or a score.
    """
    label_files = LabelFileIndex()
    labels_by_number = {number: label for label, number in enumerate(class_numbers)}

    def iterate_annotations(
        images: list[ImageInfo], split_issues: IssueCollector
    ) -> Iterator[tuple[float, ...]]:
        """Yield the fields of `BoxAnnotation` as plain tuples, which are faster to create."""
        for index, image in enumerate(images):
            label_file = label_files.find_label_file(image.path)
            if label_file is None:
                split_issues.add("unlabeled", image.path)
                continue
            width, height = image.width, image.height
            boxes = _read_label_file(label_file, labels_by_number, has_keypoints, split_issues)
            for label, x1, y1, x2, y2 in boxes:
                yield index, label, x1 * width, y1 * height, x2 * width, y2 * height, 0, math.nan

    splits = {}
    for name, paths in split_images.items():
        split_issues = issues.for_split(name)
        images = []
        for path in paths:
            try:
                images.append(read_image_header(path))
            except UserError as error:
                split_issues.add("bad_image", error)
        splits[name] = make_split(images, iterate_annotations(images, split_issues), split_issues)
    issues.add("stray_label", *label_files.list_orphan_labels())
    issues.add("shared_label", *label_files.list_shared_labels())
    issues.add("unused_labels", *label_files.list_overridden_labels())
    return splits


def _read_label_file(
    path: Path, labels_by_number: dict[int, int], has_keypoints: bool, issues: IssueCollector
) -> list[NormalizedBox]:
    try:
        lines = read_lines(path)
    except UserError as error:
        issues.add("bad_label", error)
        return []
    boxes = []
    for line_number, line in lines:
        fields = line.split()
        try:
            boxes.append(_parse_fields(fields, labels_by_number, has_keypoints))
        except ValueError as error:
            issues.add("bad_label", f"{path}, line {line_number}: {error}.")
            continue
        if len(fields) == TRIANGLE_FIELD_COUNT and not has_keypoints:
            issues.add("triangles", f"{path}, line {line_number}")
    return boxes


def _parse_fields(
    fields: list[str], labels_by_number: dict[int, int], has_keypoints: bool
) -> NormalizedBox:
    """Parse a box or a polygon with an optional score, or raise a ValueError with the cause."""
    try:
        class_number, *values = map(float, fields)
    except ValueError:
        raise ValueError(
            "expected numbers with decimal points and spaces between them, "
            f"found {' '.join(fields)[:60]!r}"
        ) from None
    label = labels_by_number.get(int(class_number)) if class_number.is_integer() else None
    if label is None:
        raise ValueError(_describe_unknown_class(class_number, labels_by_number))
    if len(values) != 4:
        values = _select_coordinates(fields, values, has_keypoints)
    if not all(map(math.isfinite, values)):
        raise ValueError("a coordinate is not a finite number")
    if max(values) > MAX_NORMALIZED_VALUE or min(values) < -MAX_NORMALIZED_VALUE:
        raise ValueError("coordinates must be fractions of the image from 0 to 1, not pixels")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return label, min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    if width < 0 or height < 0:
        raise ValueError("the width or height is negative")
    return label, x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _describe_unknown_class(class_number: float, labels_by_number: dict[int, int]) -> str:
    class_count = len(labels_by_number)
    if max(labels_by_number) >= class_count:
        return f"class {class_number:g} is not among the class numbers in `names`"
    cause = f"class {class_number:g} is outside the {class_count} names (0 to {class_count - 1})"
    if class_number == class_count:
        cause += ". Do these labels count from 1? They must count from 0"
    return cause


def _select_coordinates(fields: list[str], values: list[float], has_keypoints: bool) -> list[float]:
    """Return the box or the polygon in `values`, without keypoints or a trailing score."""
    if len(values) < 4:
        raise ValueError(f"expected class, x, y, width and height, found {len(fields)} values")
    if not has_keypoints and _has_visibility_flags(values):
        raise ValueError("these look like keypoints. If they are, add kpt_shape to data.yaml")
    if len(fields) % 5 == 0 and _are_concatenated_rows(fields):
        raise ValueError("this looks like several rows on one line")
    return values[: 4 if has_keypoints else len(values) // 2 * 2]


def _has_visibility_flags(values: list[float]) -> bool:
    """Return whether `values` are a box followed by (x, y, visibility) triples."""
    if len(values) % 3 != 1:
        return False
    flags = set(values[6::3])
    return flags <= {0, 1, 2} and (2 in flags or len(values) % 2 == 1)


def _are_concatenated_rows(fields: list[str]) -> bool:
    """Return whether exactly every fifth field is an integer. A polygon may have some anywhere."""
    return all(field.isdigit() == (index % 5 == 0) for index, field in enumerate(fields))
