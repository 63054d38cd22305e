"""Maps the boxes of source images through their tiles, to the visible part of each object."""

from typing import NamedTuple

import numpy as np

from yolo4.data.transforms.geometry import (
    CUTMIX_TILE,
    CUTOUT_TILE,
    ERASE_TILE,
    MIXUP_TILES,
    MOSAIC_TILES,
    TileParams,
)

MIN_BOX_SIZE = 2.0  # pixels; a box that clipping makes thinner than this is dropped
CORNER_INDICES = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])  # of an xyxy box, clockwise


class TransformedBoxes(NamedTuple):
    """The visible objects of a batch, ordered by sample."""

    sample_indices: np.ndarray  # [N] index in the batch
    object_indices: np.ndarray  # [N] index in the split
    boxes: np.ndarray  # [N, 4] xyxy
    weights: np.ndarray  # [N] MixUp weight × the fraction of the box that is not occluded
    visible_fractions: np.ndarray  # [N] the fraction of the object that remains visible

    def select(self, indices: np.ndarray) -> "TransformedBoxes":
        """Return the rows at `indices`, which are integers or a boolean mask."""
        return TransformedBoxes(*(column[indices] for column in self))


def transform_boxes(tiles: TileParams, boxes: np.ndarray, offsets: np.ndarray) -> TransformedBoxes:
    """Return the bounding box of the visible part of each object in `tiles`.

    Args:
        boxes: [N, 4] xyxy boxes of the entire split, in pixels of the resized images.
        offsets: [image_count + 1]; image i has `boxes[offsets[i] : offsets[i + 1]]`.
    """
    active_mask = tiles.active_mask
    sample_indices, tile_indices = active_mask[:, :CUTOUT_TILE].nonzero()
    image_indices = tiles.image_indices[sample_indices, tile_indices]
    box_counts = offsets[image_indices + 1] - offsets[image_indices]
    index_shifts = offsets[image_indices] - box_counts.cumsum() + box_counts
    object_indices = np.arange(box_counts.sum()) + np.repeat(index_shifts, box_counts)
    sample_indices = np.repeat(sample_indices, box_counts)
    tile_indices = np.repeat(tile_indices, box_counts)

    original_boxes = boxes[object_indices]
    cropped_boxes = _intersect(original_boxes, tiles.source_boxes[sample_indices, tile_indices])
    matrices = tiles.affine_matrices[sample_indices, tile_indices]
    corners = cropped_boxes[:, CORNER_INDICES] @ matrices[..., :2].mT + matrices[:, None, :, 2]
    warped_boxes = np.concatenate([corners.min(1), corners.max(1)], -1)

    # [N, K, 4]: the regions of the sample in which each object's tile is not occluded.
    regions = tiles.destination_boxes[sample_indices, tile_indices][:, None]
    if active_mask[:, CUTMIX_TILE:].any():
        is_rendered_later = tile_indices[:, None] < [CUTMIX_TILE, CUTOUT_TILE, ERASE_TILE]
        occluders = tiles.destination_boxes[sample_indices, CUTMIX_TILE:]
        regions = _subtract_boxes(regions[:, 0], occluders * is_rendered_later[..., None])
    is_rotated = matrices[:, 0, 1].any()
    if is_rotated:
        fragments = _intersect_rotated(corners, regions)
    else:
        fragments = _intersect(warped_boxes[:, None], regions)

    # A fragment under half a pixel thick is not visible, so it must not enlarge the box.
    warped_sizes = 0.99 * (warped_boxes[:, 2:] - warped_boxes[:, :2])
    is_thick = fragments[..., 2:] - fragments[..., :2] > np.minimum(0.5, warped_sizes / 3)[:, None]
    is_visible = is_thick[..., :1] & is_thick[..., 1:]
    top_left = np.where(is_visible, fragments[..., :2], 1e9).min(1)
    bottom_right = np.where(is_visible, fragments[..., 2:], -1e9).max(1)
    visible_boxes = np.concatenate([top_left, bottom_right], -1)

    visible_fractions = _box_area(fragments).sum(1) / _box_area(warped_boxes).clip(1e-9)
    visible_fractions = visible_fractions * _box_area(cropped_boxes) / _box_area(original_boxes)
    mixup_alphas = tiles.alphas[:, MIXUP_TILES.start] * active_mask[:, MIXUP_TILES.start]
    mixup_weights = np.where(
        tile_indices < MOSAIC_TILES.stop,
        1 - mixup_alphas[sample_indices],
        tiles.alphas[sample_indices, tile_indices],
    )
    unoccluded_areas = _box_area(_intersect(visible_boxes[:, None], regions)).sum(1)
    weights = mixup_weights * unoccluded_areas / _box_area(visible_boxes).clip(1e-9)
    is_large_enough = (bottom_right - top_left >= np.minimum(MIN_BOX_SIZE, warped_sizes)).all(1)
    result = TransformedBoxes(
        sample_indices, object_indices, visible_boxes, weights, visible_fractions
    )
    return result.select(is_large_enough & (visible_fractions > 0))


def _box_area(boxes: np.ndarray) -> np.ndarray:
    sizes = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sizes[..., 0] * sizes[..., 1]


def _intersect(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    top_left = np.maximum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = np.minimum(boxes1[..., 2:], boxes2[..., 2:])
    return np.concatenate([top_left, bottom_right], -1)


def _subtract_boxes(boxes: np.ndarray, occluders: np.ndarray) -> np.ndarray:
    """Return [N, 4] `boxes` minus [N, K, 4] `occluders`, as [N, cell_count, 4] disjoint boxes.

    Each box is divided into a grid along the edges of its occluders. Occluded cells are zeros.
    """
    box_count = len(boxes)
    edge_count = 2 + 2 * occluders.shape[1]
    edges = np.concatenate([boxes[:, None], occluders], 1).reshape(box_count, edge_count, 2)
    edges = np.sort(edges.clip(boxes[:, None, :2], boxes[:, None, 2:]), 1)
    xs, ys = edges[:, None, :, 0], edges[:, :, None, 1]
    coordinates = np.broadcast_arrays(xs[..., :-1], ys[:, :-1], xs[..., 1:], ys[:, 1:])
    cells = np.stack(coordinates, -1).reshape(box_count, (edge_count - 1) ** 2, 4)
    is_occluded = _box_area(_intersect(cells[:, :, None], occluders[:, None])).sum(-1) > 0
    return cells * ~is_occluded[..., None]


def _intersect_rotated(corners: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the bounding boxes of [N, 4, 2] rotated rectangles intersected with [N, K, 4] boxes.

    That is tighter than clipping the bounding box of the rectangle. The extreme points are the
    endpoints of the clipped edges (Liang-Barsky), or corners of `boxes` inside the rectangle.
    """
    origins = corners[:, None]  # [N, 1, 4, 2]
    edges = np.roll(origins, -1, axis=2) - origins
    edges = np.where(edges == 0, 1e-12, edges)
    t_top_left = (boxes[:, :, None, :2] - origins) / edges
    t_bottom_right = (boxes[:, :, None, 2:] - origins) / edges
    t_enter = np.minimum(t_top_left, t_bottom_right).max(-1, keepdims=True).clip(min=0)
    t_exit = np.maximum(t_top_left, t_bottom_right).min(-1, keepdims=True).clip(max=1)
    is_crossing = t_enter <= t_exit

    box_corners = boxes[..., CORNER_INDICES]  # [N, K, 4, 2]
    axes = edges[:, :, [0, 3]] * [[1], [-1]]  # the two edges that start at the first corner
    projections = (box_corners - origins[:, :, :1]) @ axes.mT / np.square(axes).sum(-1)[:, :, None]
    is_inside = ((projections >= 0) & (projections <= 1)).all(-1, keepdims=True)

    points = np.concatenate([origins + t_enter * edges, origins + t_exit * edges, box_corners], 2)
    is_valid = np.concatenate([is_crossing, is_crossing, is_inside], 2)
    top_left = np.where(is_valid, points, 1e9).min(2)
    bottom_right = np.where(is_valid, points, -1e9).max(2)
    return _intersect(np.concatenate([top_left, bottom_right], -1), boxes)
