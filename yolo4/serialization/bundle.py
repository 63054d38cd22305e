"""Models in memory, and the metadata that their files store."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from yolo4.config.schema import Config
from yolo4.data.dataset import CocoId
from yolo4.data.images import PAD_VALUE
from yolo4.errors import UserError, summarize_error
from yolo4.file_io import check_format_version
from yolo4.models.detection_model import DetectionModel

FORMAT_VERSION = 2  # format 2 only adds config keys, so format 1 needs no migration
# What prediction and evaluation need. Paths are excluded, since users share weights.
STORED_CONFIG_FIELDS: dict = {
    "model": True,
    "nms": True,
    "data": {"size", "resize", "val_fraction", "split_seed"},
}


class ModelMetadata(NamedTuple):
    """What a weights file stores beside its tensors. The fields are those of `ModelBundle`."""

    config: Config
    classes: list[str]
    category_ids: list[CocoId]
    trained_images: bytes | None


class ModelBundle(NamedTuple):
    """A PyTorch model with its config and class names."""

    network: DetectionModel
    config: Config
    classes: list[str]
    category_ids: list[CocoId]  # of each class, in detections.json
    # Packed fingerprints (see data.holdout). None for weights from version 0.3.0 or earlier.
    trained_images: bytes | None = b""


class ExportedModel(NamedTuple):
    """A serialized graph, which the backend for its `format` runs."""

    format: str  # as in `export --format`
    contents: Mapping[str, bytes]  # of each of its files, by suffix
    config: Config
    classes: list[str]
    category_ids: list[CocoId]
    trained_images: bytes | None = b""
    has_nms: bool = False


def build_metadata(model: ModelBundle) -> dict[str, str]:
    """Return the metadata to store with `model`.

    Its `preprocessing` entry is for other programs, and repeats what the config implies.
    """
    width, height = model.config.data.input_size
    preprocessing = {
        "width": width,
        "height": height,
        "resize": model.config.data.resize,
        "multiple": model.config.model.stride,
        "pad": PAD_VALUE,
        "channels": "RGB",
        "divide_by": 255,
    }
    metadata = {
        "yolo4_format": str(FORMAT_VERSION),
        "config": model.config.model_dump_json(include=STORED_CONFIG_FIELDS),
        "classes": msgspec.json.encode(model.classes).decode(),
        "category_ids": msgspec.json.encode(model.category_ids).decode(),
        "preprocessing": msgspec.json.encode(preprocessing).decode(),
    }
    if model.trained_images is not None:
        metadata["trained_images"] = base64.b64encode(model.trained_images).decode()
    return metadata


def parse_metadata(path: Path, metadata: Mapping[str, str]) -> ModelMetadata:
    """Parse what `build_metadata` returned for the file at `path`.

    Raises:
        UserError: If `metadata` is missing, invalid, or from a newer format version.
    """
    check_format_version(path, metadata.get("yolo4_format"), FORMAT_VERSION)
    try:
        stored_config = Config.model_validate_json(metadata["config"])
        # Only these fields are used, so a file cannot name other files or a device.
        config = Config.model_validate(stored_config.model_dump(include=STORED_CONFIG_FIELDS))
        classes = msgspec.json.decode(metadata["classes"], type=list[str])
        category_ids = msgspec.json.decode(metadata["category_ids"], type=list[CocoId])
        if not classes or len(classes) != len(category_ids):
            raise ValueError("classes and category_ids are empty or differ in length")
        encoded_images = metadata.get("trained_images")
        trained_images = None if encoded_images is None else base64.b64decode(encoded_images)
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        raise make_mismatch_error(path, error) from None
    return ModelMetadata(config, classes, category_ids, trained_images)


def make_mismatch_error(path: Path, error: Exception) -> UserError:
    return UserError(f"{path}: the weights do not match their metadata: {summarize_error(error)}.")
