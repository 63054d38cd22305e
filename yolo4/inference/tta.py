"""Tiling and test-time augmentation (TTA): the scaled, flipped and cropped views of an image."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch

from yolo4.config.schema import Config, InferenceConfig
from yolo4.data.images import PAD_VALUE, resize_image

Window = tuple[int, int, int, int]  # xyxy in the original image's pixels
# Distances from a tile's inner edge, as fractions of the tile. A nearer box is considered
# truncated, and a farther one complete. Between the two, this tile and a coarser one report it.
TRUNCATED_MARGIN = 0.01
COMPLETE_MARGIN = 0.05


class InputImage(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] RGB; it may have been resized already
    size: tuple[int, int]  # the original's width and height

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        """Return an image whose `pixels` have the original size."""
        return cls(pixels, (pixels.shape[1], pixels.shape[0]))


class AugmentedView(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] resized for the model, not yet padded
    window: Window
    image_size: tuple[int, int]
    is_flipped: bool
    finer_windows: list[Window]  # the previous level's tiles, which report the boxes they contain
    padded_size: tuple[int, int]  # the smallest valid input size, independent of the batch

    @property
    def offset(self) -> tuple[int, int]:
        """The left and top padding, in input pixels."""
        padded_width, padded_height = self.padded_size
        height, width, _ = self.pixels.shape
        return (padded_width - width) // 2, (padded_height - height) // 2

    def map_boxes_to_image(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map [N, 4] xyxy `boxes` from the padded input to the original image.

        Returns:
            The boxes, and the [N] mask of those that this view reports.
        """
        height, width, _ = self.pixels.shape
        left, top = self.offset
        fractions = ((boxes - (left, top, left, top)) / (width, height, width, height)).clip(0, 1)
        if self.is_flipped:
            fractions[:, [0, 2]] = 1 - fractions[:, [2, 0]]
        x1, y1, x2, y2 = self.window
        boxes = fractions * (x2 - x1, y2 - y1, x2 - x1, y2 - y1) + (x1, y1, x1, y1)
        keep = (boxes[:, 2:] > boxes[:, :2]).all(1)  # not entirely in the padding
        if self.window != (0, 0, *self.image_size) or self.finer_windows:
            keep &= self._are_contained(boxes, [self.window], TRUNCATED_MARGIN)
            keep &= ~self._are_contained(boxes, self.finer_windows, COMPLETE_MARGIN)
        return boxes.astype(np.float32), keep

    def _are_contained(self, boxes: np.ndarray, windows: list[Window], margin: float) -> np.ndarray:
        """Return the mask of boxes that are inside any window, with `margin` at its inner edges."""
        edges = np.reshape(windows, (-1, 4))
        window_sizes = np.tile(edges[:, 2:] - edges[:, :2], 2)
        distances = (boxes[:, None] - edges) * (1, 1, -1, -1) / window_sizes
        is_image_edge = edges == (0, 0, *self.image_size)
        return ((distances >= margin) | is_image_edge).all(2).any(1)


def is_single_view(config: InferenceConfig) -> bool:
    """Return whether tiling and test-time augmentation are both off."""
    return not config.flip and not config.tile and config.scales == (1,)


def get_images_per_batch(config: InferenceConfig) -> int:
    """Return how many images to read together. A tiled one may be huge, and fills batches alone."""
    return 1 if config.tile else config.batch


def count_views(image: InputImage, config: Config) -> int:
    """Return the number of views that `make_views` yields."""
    window_count = len(_list_windows(image.size, config.inference))
    flip_count = 2 if config.inference.flip else 1
    return window_count * len(config.inference.scales) * flip_count


def make_views(image: InputImage, config: Config) -> Iterator[AugmentedView]:
    """Yield the views of `image`, which must have its original size unless `is_single_view`."""
    windows = _list_windows(image.size, config.inference)
    stride = config.model.stride
    for scale in config.inference.scales:
        width, height = (
            max(2, round(side * scale / stride)) * stride for side in config.data.input_size
        )
        for window, finer_windows in windows:
            x1, y1, x2, y2 = window
            crop = image.pixels[y1:y2, x1:x2] if len(windows) > 1 else image.pixels
            pixels = resize_image(crop, (width, height), config.data.resize)
            padded_size = (_pad_side(pixels.shape[1], stride), _pad_side(pixels.shape[0], stride))
            view = AugmentedView(pixels, window, image.size, False, finer_windows, padded_size)
            yield view
            if config.inference.flip:
                yield view._replace(pixels=pixels[:, ::-1], is_flipped=True)


def collate_views(views: list[AugmentedView]) -> torch.Tensor:
    """Pad `views` of one padded size, and return them as [B, H, W, 3] uint8."""
    padded_width, padded_height = views[0].padded_size
    batch = np.full((len(views), padded_height, padded_width, 3), PAD_VALUE, np.uint8)
    for view, canvas in zip(views, batch, strict=True):
        left, top = view.offset
        height, width, _ = view.pixels.shape
        canvas[top : top + height, left : left + width] = view.pixels
    return torch.from_numpy(batch)


def _pad_side(length: int, stride: int) -> int:
    return max(2, math.ceil(length / stride)) * stride


def _list_windows(
    size: tuple[int, int], config: InferenceConfig
) -> list[tuple[Window, list[Window]]]:
    """Return each window of the tile pyramid, with the windows of the next finer level.

    The tile size doubles at each level, and the last level is the full image. The finest level
    that contains an object reports it. The coarser levels add a third to the cost.
    """
    width, height = size
    tile_size = config.tile or max(size)
    windows: list[tuple[Window, list[Window]]] = []
    finer_windows: list[Window] = []
    while tile_size < max(size):
        tiles = [
            (x, y, min(x + tile_size, width), min(y + tile_size, height))
            for y in _list_tile_offsets(height, tile_size, config.tile_overlap)
            for x in _list_tile_offsets(width, tile_size, config.tile_overlap)
        ]
        windows += [(tile, finer_windows) for tile in tiles]
        finer_windows = tiles
        tile_size *= 2
    return [*windows, ((0, 0, width, height), finer_windows)]


def _list_tile_offsets(length: int, tile_size: int, overlap_fraction: float) -> list[int]:
    last_offset = max(0, length - tile_size)
    max_step = tile_size - tile_size * overlap_fraction
    return np.linspace(0, last_offset, math.ceil(last_offset / max_step) + 1).astype(int).tolist()
