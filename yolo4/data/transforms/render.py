"""Renders tiles on the CPU. Each output pixel is sampled once, directly from its source image."""

from collections.abc import Mapping

import cv2
import numpy as np

from yolo4.data.images import PAD_VALUE
from yolo4.data.transforms.box_transform import CORNER_INDICES
from yolo4.data.transforms.geometry import CUTOUT_TILE, ERASE_TILE, TileParams


def render_tiles(tiles: TileParams, images: Mapping[int, np.ndarray], output: np.ndarray) -> None:
    """Fill `output`, [B, H, W, 3] uint8. `images` has the source of every active tile, by index."""
    active_mask = tiles.active_mask
    image_indices, source_boxes, matrices, destination_boxes, alphas = (
        field[active_mask] for field in tiles
    )
    regions = _compute_sampled_regions(source_boxes, matrices, destination_boxes)
    # OpenCV maps pixel centers, here from the region's origin to the destination box's.
    first_pixel = (matrices[..., :2] @ (regions[:, :2, None] + 0.5))[..., 0]
    matrices[..., 2] += first_pixel - 0.5 - destination_boxes[:, :2]

    for index, (sample_index, tile_index) in enumerate(np.argwhere(active_mask).tolist()):
        x1, y1, x2, y2 = destination_boxes[index].tolist()
        destination = output[sample_index, y1:y2, x1:x2]
        if tile_index == CUTOUT_TILE:
            destination[:] = 0
            continue
        if tile_index == ERASE_TILE:
            generator = np.random.default_rng(destination_boxes[index])  # the box is random
            destination[:] = generator.integers(256, size=destination.shape, dtype=np.uint8)
            continue
        left, top, right, bottom = regions[index].tolist()
        # The warp stalls on cache misses. A sequential copy prefetches, and halves the time.
        source = images[image_indices[index]][top:bottom, left:right].copy()
        alpha = alphas[index]
        warped = cv2.warpAffine(
            source,
            matrices[index],
            (x2 - x1, y2 - y1),
            dst=destination if alpha == 1 else None,
            borderValue=(PAD_VALUE,) * 3,
        )
        if alpha < 1:
            cv2.addWeighted(warped, alpha, destination, 1 - alpha, 0, dst=destination)


def _compute_sampled_regions(
    source_boxes: np.ndarray, matrices: np.ndarray, destination_boxes: np.ndarray
) -> np.ndarray:
    """Return [N, 4] xyxy: the part of each source box that the warp reads, at least one pixel."""
    inverses = np.linalg.inv(matrices[..., :2])
    corners = (destination_boxes[:, CORNER_INDICES] - matrices[:, None, :, 2]) @ inverses.mT
    source_min, source_max = source_boxes[:, :2], source_boxes[:, 2:]
    top_left = (corners.min(1) - 1).clip(source_min, source_max - 1).astype(np.int64)
    bottom_right = (corners.max(1) + 2).clip(top_left + 1, source_max).astype(np.int64)
    return np.concatenate([top_left, bottom_right], -1)
