"""Selects the images on which a model is evaluated."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from yolo4.data.classes import match_classes
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.holdout import (
    ensure_val_split,
    exclude_images,
    recover_val_split,
    unpack_fingerprints,
)
from yolo4.data.load import load_dataset
from yolo4.errors import UserError
from yolo4.file_io import StrPath
from yolo4.log import log_warning
from yolo4.serialization.bundle import ExportedModel, ModelBundle

ALL_SPLITS = "all"


def load_evaluation_dataset(
    data: StrPath,
    split: str,
    model: ModelBundle | ExportedModel,
    is_training_split: Callable[[DatasetSplit], bool] = lambda _: False,
) -> DetectionDataset:
    """Return the data set, with a `split` that `model` can be scored on.

    Args:
        data: The data set's directory or config file.
        split: A split's name, or ALL_SPLITS to concatenate them.
        model: Its training images are excluded from the val and test splits.
        is_training_split: Verifies a train split, for weights that do not list those images.

    Raises:
        UserError: The split has no objects or none of the model's classes, or the model's
            validation split cannot be recovered.
    """
    dataset = load_dataset(data, split)
    trained_images = unpack_fingerprints(model.trained_images or b"")
    needs_val_split = split in ("train", "val") and "val" not in dataset.splits
    if split == ALL_SPLITS:
        dataset = replace(
            dataset, splits={split: _concatenate_splits(list(dataset.splits.values()))}
        )
    elif needs_val_split and "train" in dataset.splits:
        if model.trained_images is None:
            dataset = _recover_split_by_name(dataset, model, is_training_split)
        else:
            dataset = recover_val_split(dataset, model.config.data, trained_images)
    elif split != "train":
        dataset = exclude_images(dataset, split, trained_images)
    _check_classes(dataset, split, model)
    return dataset


def _recover_split_by_name(
    dataset: DetectionDataset,
    model: ModelBundle | ExportedModel,
    is_training_split: Callable[[DatasetSplit], bool],
) -> DetectionDataset:
    """Split by file name, as releases up to 0.3.0 did. This is valid only for unchanged files."""
    config = model.config.data
    dataset = ensure_val_split(dataset, config.model_copy(update={"split_by": "name"}))
    if config.split_by != "name" and not is_training_split(dataset.get_split("train")):
        raise UserError(
            f"{dataset.source} has no validation split, and these weights from release 0.3.0 or "
            "earlier do not list their training images. No checkpoint beside them shows that the "
            "images are unchanged. If none was added, moved or renamed since training, set "
            "data.split_by=name. To score every image, use --split all."
        )
    return dataset


def _concatenate_splits(splits: list[DatasetSplit]) -> DatasetSplit:
    images = [image for split in splits for image in split.images]
    if len({image.id for image in images}) < len(images):
        images = [image._replace(id=index) for index, image in enumerate(images, 1)]
    offsets = np.cumsum([0, *map(len, splits)])
    columns = {
        name: np.concatenate([getattr(split, name) for split in splits])
        for name, value in vars(splits[0]).items()
        if isinstance(value, np.ndarray) and name in DatasetSplit.__dataclass_fields__
    }
    columns["image_indices"] += np.repeat(
        offsets[:-1], [len(split.image_indices) for split in splits]
    )
    return replace(splits[0], images=images, **columns)  # type: ignore[arg-type]


def _check_classes(
    dataset: DetectionDataset, name: str, model: ModelBundle | ExportedModel
) -> None:
    split = dataset.get_split(name)
    if split.crowd.all():
        raise UserError(
            f"{dataset.source}: the {name} split has no labeled objects to score against."
        )
    known_classes = match_classes(model.classes, dataset.classes).values()
    labeled_classes = [dataset.classes[label] for label in sorted(set(split.labels))]
    unknown_classes = [name for name in labeled_classes if name not in known_classes]
    if unknown_classes == labeled_classes:
        raise UserError(
            f"{dataset.source}: none of its classes ({', '.join(labeled_classes[:5])}) is among "
            f"the model's ({', '.join(model.classes[:5])}). Classes are matched by name."
        )
    if unknown_classes:
        log_warning(f"the model lacks these classes, whose AP is 0: {', '.join(unknown_classes)}.")
