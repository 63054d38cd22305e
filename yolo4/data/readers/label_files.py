"""Finds the YOLO label file of each image."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from yolo4.data.images import IMAGE_SUFFIXES
from yolo4.data.readers.class_lists import NAME_FILES
from yolo4.data.readers.paths import NameIndex, is_visible, list_directory
from yolo4.data.readers.split_names import find_split_word
from yolo4.errors import UserError

_NON_LABEL_STEM = re.compile(
    r"classes|labels|readme.*|source|licen[cs]e|notes?|(train|val|test)[a-z]*"
)
_IMAGE_DIRECTORY = re.compile(r"image|img|photo|pic|frame|jpe?g|png", re.IGNORECASE)
_LABEL_DIRECTORY = re.compile(r"^(?!.*pred).*(label|annot|anns?$|txt$|yolo$|^gt$)", re.IGNORECASE)


class LabelFileIndex:
    """Maps images to label files, and lists each directory once. Names match as in `NameIndex`."""

    def __init__(self) -> None:
        self._list_text_files = cache(_list_text_files)
        self._index_stems = cache(lambda directory: NameIndex(self._list_text_files(directory)))
        self._list_label_directories = cache(_list_label_directories)
        self._match_directory = cache(self._match_label_files)
        self._searched_directories: set[Path] = set()
        # By directory and name, because hashing a Path for each label file is slow.
        self._first_images: dict[Path, dict[str, Path]] = defaultdict(dict)
        self._overridden_files: set[Path] = set()
        self._shared_files: dict[Path, str] = {}

    def find_label_file(self, image: Path) -> Path | None:
        """Return the label file in a tree that mirrors the image's, or else beside the image."""
        keys = (image.stem, image.name)
        candidates = [
            (directory, file_names[key])
            for directory, file_names in self._match_directory(image.parts[:-1])
            for key in keys
            if key in file_names
        ]
        if not candidates:
            return None
        (directory, name), *others = candidates
        for other_directory, other_name in others:
            self._overridden_files.add(other_directory / other_name)
        label_file = directory / name
        first_image = self._first_images[directory].setdefault(name, image)
        if first_image is not image and first_image != image:
            self._shared_files[label_file] = f"{label_file}: {first_image} and {image}"
        return label_file

    def list_orphan_labels(self) -> list[Path]:
        """Return the label files in the searched directories that belong to no image."""
        unused_files = {
            directory / name
            for directory in self._searched_directories
            for stem, name in self._list_text_files(directory).items()
            if name not in self._first_images[directory] and _is_label_stem(stem)
        }
        return sorted(unused_files - self._overridden_files)

    def list_shared_labels(self) -> list[str]:
        """Return a message for each label file that two images use."""
        return list(self._shared_files.values())

    def list_overridden_labels(self) -> list[Path]:
        """Return the label files of images that have another one with a higher priority."""
        return sorted(
            file
            for file in self._overridden_files
            if file.name not in self._first_images[file.parent]
        )

    def _match_label_files(
        self, directory_parts: tuple[str, ...]
    ) -> list[tuple[Path, dict[str, str]]]:
        """Return each label directory, with its file names by the stem or name of their image."""
        directory = Path(*directory_parts)
        image_names = [
            name for name in list_directory(directory) if name.lower().endswith(IMAGE_SUFFIXES)
        ]
        keys = {*image_names, *(name.rpartition(".")[0] for name in image_names)}
        results = []
        for label_directory in self._find_label_directories(directory.absolute()):
            text_files = self._list_text_files(label_directory)
            stems = self._index_stems(label_directory).match(keys)
            file_names = text_files | {key: text_files[stem] for key, stem in stems.items()}
            results.append((label_directory, file_names))
        return results

    def _find_label_directories(self, directory: Path) -> list[Path]:
        """Return the mirror in a `labels` tree, and `directory` itself, if they have labels.

        If neither has, return the mirror in the only tree with a similar name.
        """
        label_directories = self._find_mirrors(directory, is_standard=True)[:1]
        if any(map(_is_label_stem, self._list_text_files(directory))):
            label_directories.append(directory)
        if not label_directories:
            label_directories = self._find_mirrors(directory, is_standard=False)
            if len(label_directories) > 1:
                raise UserError(
                    f"{directory}: both {label_directories[0]} and {label_directories[1]} look "
                    "like its labels. Rename the correct one to `labels`."
                )
        self._searched_directories.update(label_directories)
        return label_directories or [directory]

    def _find_mirrors(self, directory: Path, is_standard: bool) -> list[Path]:
        """Return the counterparts of `directory` in label trees that are not of another split."""
        mirrors = []
        for image_root in (directory, *directory.parents):
            if not _IMAGE_DIRECTORY.search(image_root.name):
                continue
            allowed_splits = (find_split_word(image_root.name), None)
            for label_root in self._list_label_directories(image_root.parent, is_standard):
                if (
                    label_root == image_root
                    or find_split_word(label_root.name) not in allowed_splits
                ):
                    continue
                mirror = label_root / directory.relative_to(image_root)
                if self._list_text_files(mirror):
                    mirrors.append(mirror)
        return mirrors


def _is_label_stem(stem: str) -> bool:
    return not _NON_LABEL_STEM.fullmatch(stem.lower())


def _list_label_directories(parent: Path, is_standard: bool) -> list[Path]:
    """Return those named `labels` if `is_standard`, and otherwise those with a similar name."""
    return [
        parent / name
        for name in list_directory(parent)
        if (name.lower() == "labels") == is_standard
        and _LABEL_DIRECTORY.search(name)
        and (parent / name).is_dir()
    ]


def _list_text_files(directory: Path) -> dict[str, str]:
    """Return the names of the possible label files by stem."""
    return {
        name.rpartition(".")[0]: name
        for name in list_directory(directory)
        if name.lower().endswith(".txt") and is_visible(name) and name not in NAME_FILES
    }
