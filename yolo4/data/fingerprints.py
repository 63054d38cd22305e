"""Hashes that detect changes to the inputs of a run: labels, images and weights."""

import hashlib
import os
import zlib
from pathlib import Path

from yolo4.data.dataset import DatasetSplit
from yolo4.errors import UserError
from yolo4.system import map_in_threads

MAX_TOTAL_BYTES = 1 << 30  # read from all the image files of a split


def hash_labels(split: DatasetSplit, classes: list[str]) -> str:
    """Return a hex digest of the class names, the image names and the annotations."""
    file_names = [image.file_name for image in split.images]
    digest = hashlib.sha256(ascii([classes, file_names]).encode())
    for array in (split.image_indices, split.boxes, split.labels, split.crowd):
        digest.update(array.tobytes())
    return digest.hexdigest()


def hash_model_files(name: str) -> str:
    """Return a hex digest of a weights file, or of all safetensors files in a directory.

    Raises:
        UserError: If `name` does not exist.
    """
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{path}: no such file.")
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def hash_images(split: DatasetSplit) -> str:
    """Return a hex digest of the image files; in a large split, of their sizes and middle bytes."""
    max_file_bytes = MAX_TOTAL_BYTES // len(split)

    def compute_checksum(path: Path) -> tuple[int, int]:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - max_file_bytes) // 2)
            return size, zlib.crc32(file.read(min(size, max_file_bytes)))

    checksums = list(map_in_threads(compute_checksum, (image.path for image in split.images)))
    return hashlib.sha256(str(checksums).encode()).hexdigest()
