"""Pascal VOC: one XML label file for each image."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from yolo4.data.dataset import BoxAnnotation, DatasetSplit, DetectionDataset, ImageInfo, make_split
from yolo4.data.images import is_image, read_image_header
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.paths import NameIndex, fold_name, read_lines
from yolo4.data.readers.split_names import group_by_split, infer_splits, select_split_names
from yolo4.data.readers.voc_xml import VocObject, read_voc_objects
from yolo4.errors import UserError
from yolo4.file_io import read_text

_MASK_SUFFIXES = (".png", ".pgm", ".pbm", ".ppm", ".pnm")


class VocAnnotation(NamedTuple):
    """An image, and the objects in its XML file."""

    image: ImageInfo
    objects: list[VocObject]


def read_voc(
    root: Path,
    images: list[Path],
    xml_files: list[Path],
    text_files: list[Path],
    issues: IssueCollector,
) -> DetectionDataset:
    """Read the data set whose files below `root` are `images`, `xml_files` and `text_files`.

    The splits come from the text files in ImageSets/Main, or else from directory names.

    Raises:
        UserError: If the only XML file is in CVAT's format, or a split name is ambiguous.
    """
    if len(xml_files) == 1:
        text = read_text(xml_files[0])
        if "<annotations>" in text and "bndbox" not in text:
            raise UserError(
                f"{xml_files[0]} is in CVAT's own format. Export it as COCO, YOLO or Pascal VOC."
            )
    label_files = _pair_label_files(images, xml_files, root, issues)
    labeled_directories = {image.parent for image in label_files}
    labeled_stems = {image.stem for image in label_files}
    other_images = [image for image in images if image.parent not in labeled_directories]
    # An image with the stem of a labeled one is its mask or depth map.
    issues.add("unused_image", *(path for path in other_images if path.stem not in labeled_stems))
    images = [image for image in images if image.parent in labeled_directories]

    split_images = _read_image_sets(text_files, images, issues)
    if not split_images:
        split_images = group_by_split(images, root, issues)
    split_annotations = {
        name: _read_annotations(paths, label_files, issues.for_split(name))
        for name, paths in split_images.items()
    }
    classes = sorted(
        {
            voc_object.name
            for annotations in split_annotations.values()
            for annotation in annotations
            for voc_object in annotation.objects
        }
    )
    splits = {
        name: _build_split(annotations, classes, issues.for_split(name))
        for name, annotations in split_annotations.items()
    }
    return DetectionDataset(root, classes, splits)


def _read_annotations(
    paths: list[Path], label_files: dict[Path, Path], issues: IssueCollector
) -> list[VocAnnotation]:
    annotations = []
    for path in paths:
        try:
            image = read_image_header(path)
        except UserError as error:
            issues.add("bad_image", error)
            continue
        if path not in label_files:
            issues.add("unlabeled", path)
            annotations.append(VocAnnotation(image, []))
            continue
        try:
            objects = read_voc_objects(label_files[path], image, issues)
        except UserError as error:
            issues.add("bad_label", error)
            continue
        annotations.append(VocAnnotation(image, objects))
    return annotations


def _build_split(
    annotations: list[VocAnnotation], classes: list[str], issues: IssueCollector
) -> DatasetSplit:
    labels = {name: label for label, name in enumerate(classes)}
    boxes = [
        BoxAnnotation(image_index, labels[name], x1, y1, x2, y2, is_difficult)
        for image_index, annotation in enumerate(annotations)
        for name, (x1, y1, x2, y2), is_difficult in annotation.objects
    ]
    return make_split([annotation.image for annotation in annotations], boxes, issues)


def _index_by_directory(files: list[Path]) -> dict[Path, dict[str, Path]]:
    """Return the files by directory and stem. Images may also be named in full: a.jpg.xml."""
    index: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in files:
        by_name = index[file.parent]
        by_name.setdefault(file.stem, file)
        if is_image(file):
            by_name.setdefault(file.name, file)
    return dict(index)


def _pair_label_files(
    images: list[Path], xml_files: list[Path], root: Path, issues: IssueCollector
) -> dict[Path, Path]:
    """Return each image's XML file, matched by file name: the `filename` tag is often stale."""
    image_index = _index_by_directory(images)
    label_index = _index_by_directory(xml_files)
    directory_splits: dict[Path, str | None] = {}
    if label_index.keys() - image_index.keys():
        directory_splits = infer_splits([*image_index, *label_index], root, IssueCollector())
    name_indices = {directory: NameIndex(by_name) for directory, by_name in image_index.items()}
    directories_by_part = defaultdict(list)
    directories_by_name = defaultdict(list)
    for directory, by_name in image_index.items():
        for part in set(directory.parts):
            directories_by_part[part].append(directory)
        for name in by_name:
            directories_by_name[fold_name(name)].append(directory)

    def find_images(label_directory: Path, stems: list[str]) -> dict[str, Path]:
        """Search the directories with the most similar paths first, and none of another split."""
        matches: dict[str, Path] = {}
        label_parts = set(label_directory.parts)
        split = directory_splits.get(label_directory)

        def get_sort_key(directory: Path) -> tuple[int, bool, bool]:
            distance = len(label_parts ^ set(directory.parts))
            return distance, *_rank_as_mask(directory, image_index[directory])

        def search_directories(directories: list[Path]) -> None:
            candidates = [
                directory
                for directory in dict.fromkeys(directories)
                if not split or directory_splits[directory] in (split, None)
            ]
            for directory in sorted(candidates, key=get_sort_key):
                if len(matches) == len(stems):
                    break
                for stem, name in name_indices[directory].match(stems).items():
                    matches.setdefault(stem, image_index[directory][name])

        if label_directory in image_index:
            search_directories([label_directory])
        if len(matches) < len(stems):  # the rarest shared component keeps the search linear
            groups = (directories_by_part[part] for part in label_directory.parts)
            search_directories(min(filter(None, groups), key=len, default=[]))
        unmatched_names = [fold_name(stem) for stem in stems if stem not in matches]
        search_directories([path for name in unmatched_names for path in directories_by_name[name]])
        return matches

    images_by_stem = {
        directory: find_images(directory, list(by_stem))
        for directory, by_stem in label_index.items()
    }
    label_files: dict[Path, Path] = {}
    for file in xml_files:
        image = images_by_stem[file.parent].get(file.stem)
        if image is None:
            issues.add("bad_image", f"{file}: there is no image named {file.stem}.")
        elif image in label_files and label_files[image].read_bytes() != file.read_bytes():
            cause = f"both {label_files[image]} and {file} look like its labels"
            issues.add("bad_label", f"{image}: {cause}.")
        else:
            label_files[image] = file
    return label_files


def _rank_as_mask(directory: Path, images: dict[str, Path]) -> tuple[bool, bool]:
    """Return a sort key that is greater for a directory of masks or depth maps than of images."""
    is_standard = any(part.lower() in ("images", "jpegimages") for part in directory.parts[-2:])
    suffix = next(iter(images.values())).suffix.lower()
    return not is_standard, suffix in _MASK_SUFFIXES


def _read_image_sets(
    text_files: list[Path], images: list[Path], issues: IssueCollector
) -> dict[str, list[Path]]:
    """Return the images of each split in ImageSets/Main."""
    list_files: dict[Path, dict[str, Path]] = defaultdict(dict)  # by the parent of ImageSets
    for file in text_files:
        # A list such as cat_train.txt is for classification.
        is_split_list = file.suffix == ".txt" and file.stem.isalpha()
        if is_split_list and file.parent.parts[-2:] == ("ImageSets", "Main"):
            list_files[file.parents[2]][file.stem] = file
    if not list_files:
        return {}
    images_by_name: dict[Path, dict[str, Path]] = {directory: {} for directory in list_files}
    for image in images:
        for directory in image.parents:
            if directory in images_by_name:
                images_by_name[directory].update({image.stem: image, image.name: image})
    split_images: dict[str, list[Path]] = defaultdict(list)
    for directory, by_stem in list_files.items():
        stems = select_split_names(by_stem)
        if not stems.keys() & {"train", "val"} and "trainval" in by_stem:
            stems["train"] = "trainval"
        for split, stem in stems.items():
            lines = read_lines(by_stem[stem])
            names = NameIndex(images_by_name[directory]).match([line for _, line in lines])
            for line_number, line in lines:
                if line in names:
                    split_images[split].append(images_by_name[directory][names[line]])
                else:
                    location = f"{by_stem[stem]}, line {line_number}"
                    message = f"{location}: there is no image named {line}."
                    issues.for_split(split).add("bad_image", message)
    if split_images:
        listed_images = {image for paths in split_images.values() for image in paths}
        issues.add("unused_image", *(image for image in images if image not in listed_images))
    return {split: list(dict.fromkeys(paths)) for split, paths in split_images.items()}
