"""Checks of a data set that has been read: its labels, its images, and duplicate files."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np

from yolo4.config.schema import DataConfig
from yolo4.data.coco_json import find_dense_images
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.holdout import compute_fingerprints
from yolo4.data.images import compute_resized_sizes, read_and_verify_image
from yolo4.data.issues import MAX_EXAMPLES, IssueCollector
from yolo4.errors import UserError
from yolo4.system import map_in_threads

TINY_BOX_SIZE = 4  # input pixels
MAX_TINY_BOX_FRACTION = 0.02  # tiny boxes are reported above this fraction of all boxes
MIN_PIXEL_RANGE = 20  # of 255; an image with a smaller range is blank


def check_labels(dataset: DetectionDataset, config: DataConfig, issues: IssueCollector) -> None:
    """Add to `issues` the results of the checks that decode no image. Training runs them too."""
    splits = dataset.splits
    classes = np.array(dataset.classes)
    train_name = next((name for name in ("train", "val") if name in splits), None)
    for name, split in splits.items():
        split_issues = issues.for_split(name)
        if split.crowd.all():
            split_issues.add(
                "no_objects" if name == train_name else "unscorable",
                f"{dataset.source}: no labeled objects in the {len(split)} {name} images, "
                f"such as {split.images[0].path}",
            )
        elif split.boxes.max() <= 2:
            cause = "every box is within 2 pixels of the origin, as if normalized and not in pixels"
            split_issues.add("bad_label", f"{dataset.source}, {name}: {cause}")
        elif name in ("train", "val"):
            absent_classes = classes[count_boxes_per_class(split, len(classes)) == 0]
            kind = "untrained_class" if name == train_name else "unscored_class"
            issues.add(kind, *absent_classes)
        if name != "train" or "val" not in splits:
            dense_indices = find_dense_images(split.image_indices, split.labels)
            split_issues.add("dense_image", *(split.images[i].path for i in dense_indices))
    if train_name:
        _report_tiny_boxes(splits[train_name], config, issues)
        if not {"train", "val"} <= splits.keys():
            _report_duplicate_images(splits[train_name], issues)
    _report_cross_split_duplicates(dataset, issues)


def check_images(split: DatasetSplit, issues: IssueCollector) -> None:
    """Decode every image of `split`, and add the corrupt and the blank ones to `issues`."""
    has_objects = np.bincount(split.image_indices, minlength=len(split)) > 0

    def find_issue(index: int) -> tuple[str, object] | None:
        image = split.images[index]
        try:
            pixels = read_and_verify_image(image)[::2, ::2]
        except UserError as error:
            return "bad_image", error
        if has_objects[index] and np.ptp(pixels) < MIN_PIXEL_RANGE:
            return "blank_image", image.path
        return None

    results = map_in_threads(find_issue, range(len(split)), chunk_size=4096)
    for kind, example in filter(None, results):
        issues.add(kind, example)


def count_boxes_per_class(split: DatasetSplit, class_count: int) -> np.ndarray:
    """Return [class_count] counts of the non-crowd boxes."""
    return np.bincount(split.labels[~split.crowd], minlength=class_count)


def compute_box_sizes(split: DatasetSplit, config: DataConfig) -> np.ndarray:
    """Return [N, 2]: the width and height of each box in pixels of the model's input."""
    scales = compute_resized_sizes(split.sizes, config.input_size, config.resize) / split.sizes
    return (split.boxes[:, 2:] - split.boxes[:, :2]) * scales[split.image_indices]


def _report_tiny_boxes(split: DatasetSplit, config: DataConfig, issues: IssueCollector) -> None:
    is_tiny = (compute_box_sizes(split, config).min(1) < TINY_BOX_SIZE) & ~split.crowd
    image_indices = split.image_indices[is_tiny]
    if len(image_indices) > MAX_TINY_BOX_FRACTION * len(split.boxes):
        paths = dict.fromkeys(split.images[index].path for index in image_indices[:MAX_EXAMPLES])
        issues.add("tiny_box", *paths, count=len(image_indices))


def _report_duplicate_images(split: DatasetSplit, issues: IssueCollector) -> None:
    first_paths: dict[bytes, Path] = {}
    with suppress(UserError):  # check_images reports an unreadable file
        for image, fingerprint in zip(split.images, compute_fingerprints(split), strict=True):
            first_path = first_paths.setdefault(fingerprint, image.path)
            if first_path != image.path:
                issues.add("duplicate_image", f"{image.path} is a copy of {first_path}")


def _report_cross_split_duplicates(dataset: DetectionDataset, issues: IssueCollector) -> None:
    """Compare files by content. Only those whose size occurs in two splits are read."""
    if len(dataset.splits) < 2:
        return
    by_file_size: dict[int, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for name, split in dataset.splits.items():
        for image in split.images:
            by_file_size[image.path.stat().st_size][name].append(image.path)
    for paths_by_split in by_file_size.values():
        if len(paths_by_split) < 2:
            continue
        digests = {
            name: {hashlib.sha256(path.read_bytes()).digest(): path for path in paths}
            for name, paths in paths_by_split.items()
        }
        for first_name, second_name in combinations(digests, 2):
            for digest, path in digests[first_name].items():
                if duplicate := digests[second_name].get(digest):
                    example = f"{path} ({first_name}) is {duplicate} ({second_name})"
                    issues.add("shared_image", example)
