"""Converts a user's map-style data set to a COCO data set on disk."""

import os
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolo4.data.classes import make_placeholder_names
from yolo4.data.coco_json import (
    CocoAnnotation,
    CocoCategory,
    CocoGroundTruth,
    CocoImage,
    write_json,
)
from yolo4.data.images import convert_to_rgb, read_image, read_image_header
from yolo4.errors import UserError, summarize_error
from yolo4.log import log_info

MAX_UNNAMED_CLASS_COUNT = 10_000  # a higher label is more likely an id than an index
PNG_COMPRESS_LEVEL = 1  # several times faster than the default, for slightly larger files
CHANNEL_COUNTS = (1, 3, 4)


@runtime_checkable
class MapDataset(Protocol):
    """Its items are `(image, boxes, labels)` or `(image, {"boxes": ..., "labels": ...})`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class UserData(NamedTuple):
    """The `data`, `val_data` and `classes` arguments of `yolo4.train`."""

    train: MapDataset
    val: MapDataset | None = None
    classes: Sequence[str] | None = None


def write_user_data(data: UserData, directory: Path) -> None:
    """Read each item once, and write train.json, val.json and the images to a new `directory`.

    An image that is given as a path is referenced. Any other is written as a PNG file.

    Raises:
        UserError: If an argument or an item is invalid. The message has the item's index.
    """
    classes = None if data.classes is None else _parse_classes(data.classes)
    datasets = {"train": ("data", data.train)}
    if data.val is not None:
        datasets["val"] = ("val_data", data.val)
    for argument_name, dataset in datasets.values():
        _check_dataset(dataset, argument_name)
    directory.mkdir()
    splits = {
        split_name: _convert_split(dataset, argument_name, directory / split_name, classes)
        for split_name, (argument_name, dataset) in datasets.items()
    }
    if classes is None:
        labels = (int(row.category_id) for split in splits.values() for row in split.annotations)
        classes = make_placeholder_names(max(labels, default=0) + 1)
    for split_name, split in splits.items():
        split.categories = [CocoCategory(index, name) for index, name in enumerate(classes)]
        write_json(directory / f"{split_name}.json", split)


def _parse_classes(classes: object) -> list[str]:
    is_sequence = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    values = list(classes) if is_sequence else []  # type: ignore[call-overload]
    if not values or not all(isinstance(name, str) and name.strip() for name in values):
        raise UserError(f"classes is {reprlib.repr(classes)}; expected a list of class names.")
    names = [name.strip() for name in values]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"classes contains {name!r} {count} times; expected distinct names.")
    return names


def _check_dataset(dataset: object, argument_name: str) -> None:
    if not isinstance(dataset, MapDataset) or isinstance(dataset, str | bytes):
        raise UserError(
            f"{argument_name} has the type {type(dataset).__name__}; expected a map-style data "
            "set, with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise UserError(f"{argument_name} has no items.")


def _convert_split(
    dataset: MapDataset, argument_name: str, image_directory: Path, classes: list[str] | None
) -> CocoGroundTruth:
    """Write the images, and return their labels. An image's id is the index of its item."""
    log_info(f"Reading {len(dataset):,} item(s) of {argument_name}.")
    split = CocoGroundTruth(images=[], categories=[], annotations=[])
    referenced_paths: set[Path] = set()
    for index in range(len(dataset)):
        try:
            item = dataset[index]
        except Exception as error:
            cause = f"{type(error).__name__}: {summarize_error(error)}"
            raise UserError(f"{argument_name}[{index}] raised {cause}.") from error
        try:
            image, target = _unpack_item(item)
            split.images.append(_store_image(image, index, image_directory, referenced_paths))
            split.annotations += _convert_target(target, index, classes)
        except UserError as error:
            raise UserError(f"{argument_name}[{index}]: {error}") from None
    for annotation_id, annotation in enumerate(split.annotations, 1):
        annotation.id = annotation_id
    return split


def _unpack_item(item: object) -> tuple[object, Mapping[str, Any]]:
    match item:
        case (image, boxes, labels):
            return image, {"boxes": boxes, "labels": labels}
        case (image, Mapping() as target):
            if "boxes" in target and "labels" in target:
                return image, target
            raise UserError(f"the target's keys are {list(target)}; expected boxes and labels.")
    raise UserError(
        f"the item is {reprlib.repr(item)}; expected (image, boxes, labels) or "
        '(image, {"boxes": ..., "labels": ...}).'
    )


def _store_image(
    image: object, index: int, directory: Path, referenced_paths: set[Path]
) -> CocoImage:
    if isinstance(image, str | os.PathLike):
        path = Path(os.path.realpath(os.path.expanduser(image)))  # noqa: PTH111
        if path not in referenced_paths:
            referenced_paths.add(path)
            header = read_image_header(path)
            return CocoImage(index, str(path), header.width, header.height)
        image = read_image(path)  # a COCO file lists each path once, so a repeated one is copied
    pixels = _convert_to_pixels(image)
    path = directory / f"item_{index:06}.png"
    directory.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=PNG_COMPRESS_LEVEL)
    height, width, _ = pixels.shape
    return CocoImage(index, f"{directory.name}/{path.name}", width, height)


def _convert_to_pixels(image: object) -> np.ndarray:
    """Return [H, W, 3] uint8 RGB. EXIF is ignored: the boxes refer to the pixels as given."""
    if isinstance(image, Tensor):
        image = _convert_tensor_image(image)
    if isinstance(image, np.ndarray):
        has_channels = image.ndim == 3 and image.shape[2] in CHANNEL_COUNTS
        if image.dtype != np.uint8 or not (image.ndim == 2 or has_channels) or image.size == 0:
            raise UserError(
                f"the image is a {image.dtype} array of shape {list(image.shape)}; expected uint8 "
                "[height, width, channels]."
            )
        is_gray = has_channels and image.shape[2] == 1
        image = Image.fromarray(image[..., 0] if is_gray else image)
    if not isinstance(image, Image.Image):
        raise UserError(
            f"the image has the type {type(image).__name__}; expected a path, a PIL image, a "
            "NumPy array or a tensor."
        )
    if image.mode in ("I", "F"):
        raise UserError(f"the image has the mode {image.mode}, whose values have no known range.")
    try:
        return convert_to_rgb(image, False)
    except (OSError, ValueError) as error:  # Pillow decodes a file on first use
        raise UserError(f"the image cannot be decoded: {summarize_error(error)}.") from None


def _convert_tensor_image(image: Tensor) -> np.ndarray:
    has_valid_dtype = image.dtype == torch.uint8 or image.is_floating_point()
    has_valid_shape = image.ndim == 3 and len(image) in CHANNEL_COUNTS and image.numel() > 0
    if not (has_valid_dtype and has_valid_shape):
        raise UserError(
            f"the image is a {image.dtype} tensor of shape {list(image.shape)}; expected uint8 or "
            "float [channels, height, width]."
        )
    image = image.detach().cpu()
    if image.is_floating_point():
        values = (image.float() * 255).round()
        if not (values.min() >= 0 and values.max() <= 255):
            raise UserError(
                f"the image has values from {image.min():.3g} to {image.max():.3g}; expected "
                "floats from 0 to 1, without normalization."
            )
        image = values.byte()
    return image.permute(1, 2, 0).numpy()


def _convert_target(
    target: Mapping[str, Any], index: int, classes: list[str] | None
) -> list[CocoAnnotation]:
    boxes = _parse_boxes(target["boxes"])
    labels = _parse_box_values(target["labels"], "labels", len(boxes))
    crowd_flags = _parse_box_values(
        target.get("iscrowd", np.zeros(len(boxes))), "iscrowd", len(boxes)
    )
    class_count = len(classes) if classes else MAX_UNNAMED_CLASS_COUNT
    annotations = []
    for box, label, is_crowd in zip(boxes.tolist(), labels, crowd_flags, strict=True):
        if not (label.is_integer() and 0 <= label < class_count):
            raise UserError(
                f"a label is {label:g}; expected a class index from 0 to {class_count - 1}."
            )
        x1, y1, x2, y2 = box
        if not (np.isfinite(box).all() and x1 <= x2 and y1 <= y2):
            raise UserError(f"a box is {box}; expected finite pixel coordinates x1, y1, x2, y2.")
        bbox = (x1, y1, x2 - x1, y2 - y1)
        area = (x2 - x1) * (y2 - y1)
        annotations.append(CocoAnnotation(index, int(label), bbox, area, int(bool(is_crowd))))
    return annotations


def _parse_boxes(value: object) -> np.ndarray:
    box_format = getattr(getattr(value, "format", None), "name", "XYXY")  # torchvision's attribute
    if box_format != "XYXY":
        raise UserError(f"boxes has the format {box_format}; expected XYXY.")
    boxes = _convert_to_floats(value, "boxes")
    if boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise UserError(f"boxes has the shape {list(boxes.shape)}; expected [N, 4].")
    return boxes.reshape(-1, 4)


def _parse_box_values(value: object, name: str, box_count: int) -> list[float]:
    values = _convert_to_floats(value, name)
    if values.shape != (box_count,):
        raise UserError(
            f"{name} has the shape {list(values.shape)}; expected [{box_count}], one for each box."
        )
    return values.tolist()


def _convert_to_floats(value: object, name: str) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.tolist()  # of any device and dtype
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{name} is {reprlib.repr(value)}; expected an array of numbers.") from None
