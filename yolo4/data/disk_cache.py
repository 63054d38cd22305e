"""Files in the cache directory that let later runs skip decoding a split.

Their names hash the size and the timestamps of every image file, so an edit invalidates them.
"""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from yolo4.config.schema import DataConfig
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.issues import IssueCollector
from yolo4.data.load import raise_or_warn
from yolo4.data.validation import check_images
from yolo4.errors import UserError
from yolo4.file_io import replace_atomically
from yolo4.log import log_info
from yolo4.system import get_cache_directory, map_in_threads
from yolo4.version import VERSION

DECODE_CHUNK_SIZE = 256  # images held in memory while a cache file is written


def check_cache_directory(config: DataConfig, dataset: DetectionDataset) -> None:
    """Raise a UserError if the disk cache would be written inside `dataset`."""
    if config.cache != "disk":
        return
    directory = _get_image_cache_directory(config)
    for data_directory in dataset.directories:
        if directory.resolve().is_relative_to(data_directory.resolve()):
            raise UserError(
                f"{directory} is inside the data at {data_directory}. "
                "Set data.cache_directory to a directory outside it."
            )


def build_cache_file(
    split: DatasetSplit,
    config: DataConfig,
    settings: object,
    decode: Callable[[int], np.ndarray],
    total_bytes: int,
) -> Path:
    """Return the file of `decode(0)`, `decode(1)`, ... concatenated, and write it if it is missing.

    `settings` are the values that `decode` depends on. Of concurrent ranks, only one writes.
    """
    import filelock

    directory = _get_image_cache_directory(config)
    prefix = _hash_value([[os.fspath(image.path.absolute()) for image in split.images], settings])
    path = directory / f"{prefix}-{_hash_file_metadata(split)}.rgb"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory / f"{prefix}.lock"):
            if not path.exists() or path.stat().st_size != total_bytes:
                for outdated_path in directory.glob(f"*{prefix}-*"):
                    outdated_path.unlink()
                _write_images(path, decode, len(split), total_bytes)
    except OSError as error:
        raise UserError(
            f"{directory}: cannot write the image cache: {error.strerror}. "
            "Set data.cache_directory to another directory."
        ) from None
    return path


def verify_images_once(split: DatasetSplit, source: Path) -> None:
    """Raise a UserError for corrupt images, unless an earlier run has decoded the same files."""
    marker = get_cache_directory() / "verified" / _hash_file_metadata(split)
    with suppress(OSError):  # the cache directory may be inaccessible
        if marker.exists():
            return
    issues = IssueCollector()
    check_images(split, issues)
    raise_or_warn(issues, source)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _get_image_cache_directory(config: DataConfig) -> Path:
    return Path(config.cache_directory or get_cache_directory() / "images").expanduser()


def _write_images(
    path: Path, decode: Callable[[int], np.ndarray], image_count: int, total_bytes: int
) -> None:
    free_bytes = shutil.disk_usage(path.parent).free
    if total_bytes > free_bytes:
        raise OSError(
            0, f"it needs {total_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free"
        )
    log_info(f"Caching {image_count} resized images ({total_bytes / 1e9:.2f} GB) in {path.parent}")
    with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
        for pixels in map_in_threads(decode, range(image_count), DECODE_CHUNK_SIZE):
            file.write(np.ascontiguousarray(pixels).data)
        file.flush()
        os.fsync(file.fileno())


def _hash_file_metadata(split: DatasetSplit) -> str:
    records = []
    for image in split.images:
        try:
            status = image.path.stat()
        except OSError as error:
            raise UserError(f"{image.path}: {error.strerror}.") from None
        # st_ctime changes even if a copy preserves the size and the modification time.
        timestamps = (status.st_mtime_ns, status.st_ctime_ns)
        records.append((image.path.name, image.width, image.height, status.st_size, timestamps))
    return _hash_value([records, VERSION])


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
