"""Train/validation splitting, and the exclusion of training images from evaluation."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from yolo4.config.schema import DataConfig
from yolo4.data.dataset import DatasetSplit, DetectionDataset, ImageInfo
from yolo4.errors import UserError
from yolo4.log import log_warning
from yolo4.system import map_in_threads

SAMPLED_BYTES = 16 << 10
# Weights store these, so the definition is part of their format. 40 bits keep false matches among
# a million images rare.
FINGERPRINT_BYTES = 5


def compute_fingerprints(split: DatasetSplit) -> list[bytes]:
    """Return a short hash of each image file, which does not depend on its name or directory."""
    return list(map_in_threads(_compute_fingerprint, split.images))


def pack_fingerprints(fingerprints: Iterable[bytes]) -> bytes:
    """Return the distinct `fingerprints`, sorted and concatenated, as weights store them."""
    return b"".join(sorted(set(fingerprints)))


def unpack_fingerprints(packed: bytes) -> set[bytes]:
    """Invert `pack_fingerprints`."""
    offsets = range(0, len(packed), FINGERPRINT_BYTES)
    return {packed[offset : offset + FINGERPRINT_BYTES] for offset in offsets}


def ensure_val_split(dataset: DetectionDataset, config: DataConfig) -> DetectionDataset:
    """Return `dataset` with train and val splits that share no image, if it has either split."""
    names = [name for name in ("train", "val") if name in dataset.splits]
    if len(names) == 1:
        (name,) = names
        splits = split_train_val(dataset.splits[name], config)
        missing_name = "validation" if name == "train" else "train"
        log_warning(
            f"{dataset.source} has no {missing_name} split: its {len(dataset.splits[name])} {name} "
            f"images are divided by seed {config.split_seed}, {len(splits['train'])} for training "
            f"and {len(splits['val'])} for validation."
        )
        return replace(dataset, splits=dataset.splits | splits)
    if len(names) == 2 and config.split_by == "content":
        return exclude_images(dataset, "val", set(compute_fingerprints(dataset.splits["train"])))
    return dataset


def split_train_val(split: DatasetSplit, config: DataConfig) -> dict[str, DatasetSplit]:
    """Return the train and val parts of `split`, in the order of a seeded hash of each image.

    With `data.split_by=content`, all copies of a file are in the same part.
    """
    if len(split) < 2:
        return {"train": split, "val": split}
    keys = compute_fingerprints(split) if config.split_by == "content" else []
    if len(set(keys)) < 2:
        keys = [os.fsencode(image.file_name) for image in split.images]
    prefix = f"{config.split_seed} ".encode()
    ranked_keys = sorted(set(keys), key=lambda key: hashlib.sha256(prefix + key).digest())
    val_count = min(max(1, round(config.val_fraction * len(ranked_keys))), len(ranked_keys) - 1)
    val_keys = set(ranked_keys[:val_count])
    return _partition(split, np.array([key in val_keys for key in keys]))


def recover_val_split(
    dataset: DetectionDataset, config: DataConfig, trained_images: set[bytes]
) -> DetectionDataset:
    """Move the train images whose fingerprints are not in `trained_images` to a val split.

    Raises:
        UserError: If no image remains for the val split.
    """
    split = dataset.splits["train"]
    fingerprints = compute_fingerprints(split) if trained_images else []
    is_val = np.array([fingerprint not in trained_images for fingerprint in fingerprints], bool)
    if is_val.all() or len(set(fingerprints)) < 2:  # other data, or identical images
        return ensure_val_split(dataset, config)
    if not is_val.any():
        raise UserError(
            f"{dataset.source} has no validation split, and the model trained on all of its "
            f"{len(split)} images. To score them anyway, give --split all."
        )
    log_warning(
        f"{dataset.source} has no validation split. The model trained on {(~is_val).sum()} of its "
        f"images, and the other {is_val.sum()} are the validation split."
    )
    return replace(dataset, splits=dataset.splits | _partition(split, is_val))


def exclude_images(
    dataset: DetectionDataset, name: str, trained_images: set[bytes]
) -> DetectionDataset:
    """Remove `trained_images` from the split `name`, unless it consists of nothing else."""
    if not trained_images:
        return dataset
    split = dataset.get_split(name)
    is_trained = np.array([key in trained_images for key in compute_fingerprints(split)])
    if is_trained.all():
        log_warning(
            f"every {name} image is also a training image, so AP does not measure generalization."
        )
    elif is_trained.any():
        log_warning(
            f"{is_trained.sum()} of the {len(split)} {name} images are also training images, and "
            f"are not scored. Example: {split.images[is_trained.argmax()].path}"
        )
        split = split.subset(np.flatnonzero(~is_trained).tolist())
    return replace(dataset, splits=dataset.splits | {name: split})


def _partition(split: DatasetSplit, is_val: np.ndarray) -> dict[str, DatasetSplit]:
    masks = {"train": ~is_val, "val": is_val}
    return {name: split.subset(np.flatnonzero(mask).tolist()) for name, mask in masks.items()}


def _compute_fingerprint(image: ImageInfo) -> bytes:
    """Hash the length and the middle of a compressed file, and all of an uncompressed one.

    Different uncompressed images have equal lengths, and may differ in only a few pixels.
    """
    try:
        with image.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            is_compressed = 8 * size < 7 * image.width * image.height  # under 7 bits per pixel
            sampled_size = SAMPLED_BYTES if is_compressed else size
            file.seek(max(0, size - sampled_size) // 2)
            content = size.to_bytes(8) + file.read(sampled_size)
    except OSError as error:
        raise UserError(f"{image.path}: {error.strerror}.") from None
    return hashlib.sha256(content).digest()[:FINGERPRINT_BYTES]
