"""`augment.transforms`: users' own transforms, applied to each rendered sample and its boxes."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from yolo4.config.components import import_callable
from yolo4.data.transforms.box_transform import TransformedBoxes
from yolo4.errors import UserError, summarize_error

Transform = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]


class CustomTransforms:
    """Calls `transform(image, boxes, rng) -> (image, boxes)` for each transform and sample.

    `image` is [H, W, 3] uint8 RGB, `boxes` is [N, 4] float32 xyxy in pixels, and `rng` is seeded
    for that sample and transform. The result has the same shapes, with the boxes in the same order.
    """

    def __init__(self, import_paths: Sequence[str]):
        """Import each function, or instantiate each class without arguments.

        Raises:
            UserError: If that fails, or if an instance is not callable.
        """
        self._import_paths = tuple(import_paths)
        self._transforms = [_load_transform(import_path) for import_path in import_paths]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Make a spawned worker import the transforms again, so they need not be picklable."""
        return type(self), (self._import_paths,)

    def __call__(
        self, pixels: np.ndarray, targets: TransformedBoxes, seeds: np.ndarray
    ) -> TransformedBoxes:
        """Transform `pixels`, [B, H, W, 3] uint8, in place with the [B] `seeds`.

        Return `targets` with the transformed boxes. After each transform, boxes are clipped to the
        image, and those without area are dropped.

        Raises:
            UserError: If a transform raises an exception or returns an invalid result.
        """
        _, height, width, _ = pixels.shape
        for index, import_path in enumerate(self._import_paths):
            # The key is not `index`, so that inserting a transform does not reseed the others.
            occurrence = self._import_paths[:index].count(import_path)
            spawn_key = (zlib.crc32(import_path.encode()), occurrence)
            boxes = targets.boxes.astype(np.float32)
            for sample_index, image in enumerate(pixels):
                seed = np.random.SeedSequence(int(seeds[sample_index]), spawn_key=spawn_key)
                in_sample = targets.sample_indices == sample_index
                image[:], boxes[in_sample] = self._apply_transform(
                    index, image, boxes[in_sample], np.random.default_rng(seed)
                )
            boxes = boxes.clip(0, (width, height, width, height))
            has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
            targets = targets._replace(boxes=boxes).select(has_area)
        return targets

    def _apply_transform(
        self, index: int, image: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        import_path = self._import_paths[index]
        try:
            result = self._transforms[index](image, boxes, rng)
        except Exception as error:  # a user's code may raise anything
            raise _make_error(import_path, f"raised {_format_exception(error)}") from error
        try:
            return _validate_result(result, image.shape, len(boxes))
        except ValueError as error:
            raise _make_error(import_path, f"returned {error}") from None


def _load_transform(import_path: str) -> Transform:
    try:
        transform = import_callable(import_path)
    except UserError as error:
        raise UserError(f"augment.transforms: {error}") from None
    except Exception as error:  # a user's constructor may raise anything
        cause = f"cannot be instantiated without arguments: {_format_exception(error)}"
        raise _make_error(import_path, cause) from error
    if not callable(transform):
        raise _make_error(import_path, "has no method __call__(self, image, boxes, rng)")
    return transform


def _validate_result(
    result: Any, image_shape: tuple[int, ...], box_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image and the [box_count, 4] boxes, or raise a ValueError that describes them."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(
            f"a value of type {type(result).__name__}; expected the pair (image, boxes)"
        )
    image, boxes = result
    if not isinstance(image, np.ndarray):
        raise ValueError(f"an image of type {type(image).__name__}; expected a NumPy array")
    if image.dtype != np.uint8 or image.shape != image_shape:
        raise ValueError(
            f"a {image.dtype} image of shape {image.shape}; expected uint8 of shape {image_shape}"
        )
    try:
        boxes = np.asarray(boxes, np.float32)
    except (TypeError, ValueError):
        raise ValueError("boxes that are not an array of numbers") from None
    if boxes.shape == (0,):  # an empty list
        boxes = boxes.reshape(0, 4)
    if boxes.shape != (box_count, 4):
        raise ValueError(
            f"boxes of shape {boxes.shape}; expected {(box_count, 4)}. "
            "To drop a box, set its coordinates to 0"
        )
    # Treating inverted boxes as empty would let a faulty flip drop every label without an error.
    is_valid = np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not is_valid.all():
        coordinates = ", ".join(f"{value:g}" for value in boxes[is_valid.argmin()])
        raise ValueError(
            f"the box ({coordinates}); expected finite coordinates with x1 <= x2 and y1 <= y2"
        )
    return image, boxes


def _format_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {summarize_error(error)}".removesuffix(": ")


def _make_error(import_path: str, cause: str) -> UserError:
    return UserError(f"augment.transforms: {import_path} {cause}.")
