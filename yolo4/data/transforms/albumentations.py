"""`augment.albumentations`: that library's transforms, applied to each rendered sample."""

import os
import random
import warnings
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from yolo4.config.components import import_component
from yolo4.config.field_types import is_import_path
from yolo4.data.transforms.box_transform import TransformedBoxes
from yolo4.errors import (
    UserError,
    import_optional_dependency,
    suggest_closest_name,
    summarize_error,
)

TransformSpec = dict[str, dict[str, Any]]  # one class name or import path, and its arguments


class AlbumentationsAdapter:
    """Applies an `albumentations.Compose` to the samples of a batch."""

    def __init__(self, specs: Sequence[TransformSpec], min_visible: float):
        """Build the transforms. Boxes with a visible fraction below `min_visible` are dropped.

        Raises:
            UserError: If a name is unknown, or a transform rejects its arguments.
        """
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # the import would check for a new version
        library = import_optional_dependency("albumentations", "albumentations")
        bbox_params = library.BboxParams(
            "pascal_voc", ["rows"], min_visibility=min_visible, clip=True
        )
        transforms = [_build_transform(library, spec) for spec in specs]
        with warnings.catch_warnings(action="ignore"):  # it warns if no transform moves boxes
            self._compose = library.Compose(transforms, bbox_params)

    def __call__(
        self, pixels: np.ndarray, targets: TransformedBoxes, seeds: np.ndarray
    ) -> TransformedBoxes:
        """Transform `pixels`, [B, H, W, 3] uint8, in place with the [B] `seeds`.

        A result of another size is resized to (W, H). Return the remaining `targets`.
        """
        _, height, width, _ = pixels.shape
        kept_rows, boxes = [], []
        for sample_index, image in enumerate(pixels):
            rows = np.flatnonzero(targets.sample_indices == sample_index)
            # set_random_seed would give every transform the same sequence, and correlate them.
            seed = int(seeds[sample_index])
            self._compose.set_random_state(np.random.default_rng(seed), random.Random(seed))
            try:
                result = self._compose(image=image, bboxes=targets.boxes[rows], rows=rows.tolist())
            except Exception as error:  # a transform may raise anything
                raise _make_error(f"a transform failed: {_format_cause(error)}") from None
            output = result["image"]
            if output.dtype != np.uint8 or output.shape[2:] != (3,):
                raise _make_error("the result must be uint8 RGB. The model normalizes its input")
            image[:] = cv2.resize(output, (width, height))
            output_height, output_width, _ = output.shape
            scale = np.tile([width / output_width, height / output_height], 2)
            boxes.append(np.reshape(result["bboxes"], (-1, 4)) * scale)
            kept_rows += list(result["rows"])
        return targets.select(np.array(kept_rows, int))._replace(boxes=np.concatenate(boxes))


def _build_transform(library: Any, spec: TransformSpec) -> Any:
    ((name, arguments),) = spec.items()
    transform_class = _find_transform_class(library, name)
    try:
        if "transforms" in arguments:  # a container, such as OneOf
            child_specs = [
                item if isinstance(item, dict) else {item: {}} for item in arguments["transforms"]
            ]
            children = [_build_transform(library, child_spec) for child_spec in child_specs]
            arguments = arguments | {"transforms": children}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Argument.* not valid")  # it would be ignored
            transform = transform_class(**arguments)
    except UserError:
        raise
    except Exception as error:  # a user's class may raise anything
        raise _make_error(f"{name}: {_format_cause(error)}") from None
    if not isinstance(transform, (library.BasicTransform, library.BaseCompose)):
        raise _make_error(
            f"{name} returned a {type(transform).__name__}; expected an albumentations transform. "
            "For other callables, use augment.transforms"
        )
    return transform


def _find_transform_class(library: Any, name: str) -> Any:
    if is_import_path(name):
        try:
            return import_component(name)
        except UserError as error:
            raise UserError(f"augment.albumentations: {error}") from None
    base_classes = (library.BasicTransform, library.BaseCompose)
    classes = {
        class_name: value
        for class_name, value in vars(library).items()
        if isinstance(value, type) and issubclass(value, base_classes)
    }
    if name not in classes:
        suggestion = suggest_closest_name(name, classes)
        raise UserError(f"augment.albumentations: unknown transform {name}.{suggestion}")
    return classes[name]


def _format_cause(error: Exception) -> str:
    return summarize_error(error).partition(" [type=")[0].rstrip(".")  # pydantic's details follow


def _make_error(cause: str) -> UserError:
    return UserError(f"augment.albumentations: {cause}.")
