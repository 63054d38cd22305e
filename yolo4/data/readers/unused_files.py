"""Reports the files and image pages of a data set that its reader did not use."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from yolo4.data.dataset import DetectionDataset
from yolo4.data.images import IMAGE_SUFFIXES, has_multiple_frames
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.paths import FileListing, fold_name, list_directory
from yolo4.errors import UserError

_LABEL_SUFFIXES = (".txt", ".xml", ".json")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".data")
_MULTI_FRAME_SUFFIXES = (".tif", ".tiff", ".webp", ".avif")
_UNSUPPORTED_SUFFIXES = (
    *(".gif", ".heic", ".heif", ".jxl", ".tga", ".psd", ".exr", ".hdr", ".pfm", ".dcm", ".svg"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"),
)


class _UnusedFile(NamedTuple):
    directory: Path
    real_directory: str
    name: str
    stem: str  # folded, as is the suffix
    suffix: str

    @property
    def path(self) -> Path:
        return self.directory / self.name


def report_unused_files(
    dataset: DetectionDataset,
    listing: FileListing,
    label_suffix: str,
    used_files: Collection[Path],
    issues: IssueCollector,
) -> None:
    """Add to `issues` the files that `dataset` was not read from.

    Args:
        listing: The files of the data set's directory; empty if the user passed a single file.
        label_suffix: The suffix of the label files in the format that was read.
        used_files: The data set config file or the COCO files that were read.
    """
    image_names = _group_by_real_directory(
        image.path for split in dataset.splits.values() for image in split.images
    )
    used_names = _group_by_real_directory(used_files)
    for real_directory, names in image_names.items():
        used_names[real_directory] |= names
    unused_files = _list_unused_files(listing, used_names)

    unused_images = [file for file in unused_files if file.suffix in IMAGE_SUFFIXES]
    if issues.contains_in_any_split("bad_image"):
        unused_images = []  # the unreadable images would be reported a second time
    if label_suffix != ".xml":  # the VOC reader reports its own, and excludes masks
        issues.add("unused_image", *(file.path for file in unused_images))
    unused_stems = {file.stem for file in unused_images}
    # In a directory that is in use, the YOLO reader reports the label files of unlisted images.
    outside_stems = {file.stem for file in unused_images if file.real_directory not in image_names}
    used_stems = {
        fold_name(name.rpartition(".")[0]) for names in image_names.values() for name in names
    }
    for file in unused_files:
        is_label_file = file.suffix in _LABEL_SUFFIXES
        if file.suffix == label_suffix != ".json":
            if file.suffix == ".txt" and file.stem in outside_stems and file.stem not in used_stems:
                issues.add("unused_labels", file.path)
        elif is_label_file and file.stem in unused_stems:
            issues.add("unused_labels", file.path)
        elif file.suffix in _CONFIG_SUFFIXES or (is_label_file and file.stem in used_stems):
            issues.add("unused_file", file.path)

    unlisted_directories = map(Path, image_names.keys() - map(os.path.realpath, listing))
    outside_listing = {directory: list_directory(directory) for directory in unlisted_directories}
    unused_files += _list_unused_files(outside_listing, used_names)
    unsupported = sorted(file for file in unused_files if file.suffix in _UNSUPPORTED_SUFFIXES)
    issues.add("unsupported_image", *(file.path for file in unsupported))


def report_unused_frames(dataset: DetectionDataset, issues: IssueCollector) -> None:
    """Add to `issues` the images that have more than one page or frame."""
    for name, split in dataset.splits.items():
        for image in split.images:
            if image.path.name.lower().endswith(_MULTI_FRAME_SUFFIXES):
                with suppress(UserError):  # decoding reports a corrupt image
                    if has_multiple_frames(image.path):
                        issues.for_split(name).add("multi_frame_image", image.path)


def _group_by_real_directory(paths: Iterable[Path]) -> dict[str, set[str]]:
    """Return the file names by directory, with the directory's symbolic links resolved."""
    names_by_parts = defaultdict(list)
    for path in paths:
        names_by_parts[path.parts[:-1]].append(path.name)  # path.parent is several times slower
    names_by_directory = defaultdict(set)
    for parts, names in names_by_parts.items():
        names_by_directory[os.path.realpath(Path(*parts))].update(names)
    return names_by_directory


def _list_unused_files(listing: FileListing, used_names: dict[str, set[str]]) -> list[_UnusedFile]:
    unused_files = []
    for directory, names in listing.items():
        real_directory = os.path.realpath(directory)
        excluded_names = used_names.get(real_directory, set())
        for name in names:
            if name not in excluded_names:
                stem, dot, extension = fold_name(name).rpartition(".")
                file = _UnusedFile(directory, real_directory, name, stem, dot + extension)
                unused_files.append(file)
    return unused_files
