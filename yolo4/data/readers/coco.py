"""COCO JSON: one label file for each split."""

import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from yolo4.data.classes import match_classes
from yolo4.data.coco_json import CocoCategory, CocoGroundTruth
from yolo4.data.dataset import CocoId, DatasetSplit, DetectionDataset, ImageInfo, make_split
from yolo4.data.images import IMAGE_SUFFIXES, read_image_header
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.coco_variants import read_normalized_labels
from yolo4.data.readers.path_mapping import PathResolver
from yolo4.data.readers.paths import list_directory
from yolo4.data.readers.split_names import find_exact_split, find_split_word, infer_splits
from yolo4.errors import UserError

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def find_label_files(files: list[Path]) -> list[Path]:
    """Return the JSON files that start like COCO labels and have a list of images."""
    return [
        file
        for file in files
        if file.suffix.lower() == ".json"
        and not file.name.startswith(_OTHER_TASK_PREFIXES)
        and _has_coco_keys(file)
    ]


def read_coco(
    source: Path, root: Path, label_files: list[Path], issues: IssueCollector
) -> DetectionDataset:
    """Read `label_files`, which are below `root`, as the splits of the data set at `source`.

    Raises:
        UserError: If a file is invalid, or two files belong to the same split.
    """
    split_files = _assign_splits(label_files, root, issues)
    ground_truths = {name: read_normalized_labels(file) for name, file in split_files.items()}
    split_names = sorted(ground_truths, key=lambda name: name != "train")
    classes = _merge_classes([ground_truths[name] for name in split_names])
    resolver = PathResolver(root, issues, keep_split_directory=False)
    splits = {}
    for name in split_names:
        ground_truth, file = ground_truths[name], split_files[name]
        paths = _resolve_images(ground_truth, file, root, name, resolver)
        splits[name] = _build_split(ground_truth, paths, file, classes, issues.for_split(name))
    return DetectionDataset(source, classes, splits)


def _has_coco_keys(file: Path) -> bool:
    with file.open("rb") as stream:
        if not re.search(rb'"(images|annotations|categories)"', stream.read(1 << 16)):
            return False
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(re.search(rb'"images"\s*:\s*\[', content))


def _assign_splits(label_files: list[Path], root: Path, issues: IssueCollector) -> dict[str, Path]:
    """Return the label file of each split."""
    directory_splits = infer_splits([file.parent for file in label_files], root, issues)
    file_counts = Counter(file.parent for file in label_files)
    split_files: dict[str, Path] = {}
    for file in label_files:
        name_split = find_split_word(file.stem)
        directory_split = directory_splits[file.parent]
        # val/test_tube.json is val, but train/pets_val.json beside train/pets_train.json is too.
        if find_exact_split(file.stem) or file_counts[file.parent] > 1:
            split = name_split or directory_split or "train"
        else:
            split = directory_split or name_split or "train"
        if split in split_files:
            raise UserError(
                f"{split_files[split]} and {file} both look like {split} labels. "
                "Pass one as --data."
            )
        split_files[split] = file
    return split_files


def _merge_classes(ground_truths: list[CocoGroundTruth]) -> list[str]:
    """Return the class names of all splits, and rename categories to their first spelling.

    Splits may number their classes differently, so classes are matched by name.
    """
    classes: list[str] = []
    for ground_truth in ground_truths:
        for category in ground_truth.categories:
            category.name = category.name or str(category.id)
        names = [category.name for category in _list_class_categories(ground_truth)]
        name_mapping = match_classes(names, classes) if classes else {}
        for category in ground_truth.categories:
            category.name = name_mapping.get(category.name, category.name)
        classes += (name_mapping.get(name, name) for name in names)
        classes = list(dict.fromkeys(classes))
    return classes


def _list_class_categories(ground_truth: CocoGroundTruth) -> list[CocoCategory]:
    """Omit unused supercategories. Some exporters list the data set itself as one."""
    child_counts = Counter(category.supercategory for category in ground_truth.categories)

    def has_children(category: CocoCategory) -> bool:
        self_reference_count = int(category.supercategory == category.name)
        return child_counts[category.name] > self_reference_count

    if not any(map(has_children, ground_truth.categories)):
        return ground_truth.categories
    used_ids = {annotation.category_id for annotation in ground_truth.annotations}
    return [
        category
        for category in ground_truth.categories
        if category.id in used_ids or not has_children(category)
    ]


def _build_split(
    ground_truth: CocoGroundTruth,
    paths: list[Path | str],
    file: Path,
    classes: list[str],
    issues: IssueCollector,
) -> DatasetSplit:
    """Build a split from `file`. `paths` has the path of each image, or an error message."""
    images: list[ImageInfo] = []
    image_indices: dict[CocoId, int] = {}
    first_indices: dict[tuple[str, ...], int] = {}  # by path components, which hash faster
    for index, (record, path) in enumerate(zip(ground_truth.images, paths, strict=True)):
        try:
            if not record.file_name:
                raise UserError(f"{file}, images[{index}]: no file_name or coco_url.")
            if isinstance(path, str):
                raise UserError(f"{file}, images[{index}]: {path}")
            first_index = first_indices.setdefault(path.parts, index)
            if first_index != index:
                raise UserError(
                    f"{file}, images[{index}]: {record.file_name} and images[{first_index}], "
                    f"{ground_truth.images[first_index].file_name}, both resolve to {path}."
                )
            width, height = round(record.width or 0), round(record.height or 0)
            if not (width and height):
                header = read_image_header(path)
                width, height = header.width, header.height
        except UserError as error:
            issues.add("bad_image", error)
            continue
        image_indices[record.id] = len(images)
        images.append(ImageInfo(path, width, height, record.file_name, record.id))

    class_indices = {name: index for index, name in enumerate(classes)}
    labels_by_id = {
        category.id: class_indices[category.name]
        for category in _list_class_categories(ground_truth)
    }

    def iterate_annotations() -> Iterator[tuple[float, ...]]:
        """Yield the fields of `BoxAnnotation` as plain tuples, which are faster to create."""
        for annotation in ground_truth.annotations:
            image_index = image_indices.get(annotation.image_id)
            if image_index is not None:
                x, y, width, height = annotation.bbox
                label = labels_by_id[annotation.category_id]
                is_crowd = 1.0 if annotation.iscrowd else 0.0
                area = annotation.area or width * height
                yield image_index, label, x, y, x + width, y + height, is_crowd, area

    category_ids = {classes[label]: category_id for category_id, label in labels_by_id.items()}
    return replace(make_split(images, iterate_annotations(), issues), category_ids=category_ids)


def _resolve_images(
    ground_truth: CocoGroundTruth, file: Path, root: Path, split: str, resolver: PathResolver
) -> list[Path | str]:
    names = [record.file_name for record in ground_truth.images]
    paths = resolver.resolve_list(names, _list_image_directories(file, root, split), str(file))
    if names and all(names) and not any(isinstance(path, Path) for path in paths):
        paths[0] = f"{paths[0]} Put the images beside the labels, or in `images`."
    return paths


def _list_image_directories(file: Path, root: Path, split: str) -> list[Path]:
    """Return where exporters put images: by the labels, in `images`, or in a split directory."""
    bases = dict.fromkeys([file.parent, file.absolute().parent.parent, root])
    split_directories = sorted(
        name
        for base in bases
        for parent in (base, base / "images")
        for name in list_directory(parent)
        if not name.lower().endswith(IMAGE_SUFFIXES) and find_split_word(name) == split
    )
    names = (file.stem.removeprefix("instances_"), file.stem.rpartition("_")[2], "", "data")
    directories = [
        directory
        for name in (*names, *split_directories)
        for base in bases
        for directory in (base / name, base / "images" / name, base / name / "images")
    ]
    directories += [base / "JPEGImages" for base in bases]
    return [directory for directory in directories if os.path.isdir(directory)]  # noqa: PTH112
