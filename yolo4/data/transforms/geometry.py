"""Samples the parameters of all geometric and mixing augmentations, as tiles.

A tile warps one source image, by an affine matrix, into a destination box of the sample. In
rendering order, a sample's tiles are: its four Mosaic tiles, the MixUp partner's four, the CutMix
patch, the CutOut box and the random erasing box. Without Mosaic, the first of each four covers the
entire sample. Coordinates are continuous: pixel i spans i to i + 1.
"""

from typing import NamedTuple

import numpy as np

from yolo4.config.schema import AugmentConfig
from yolo4.data.transforms.rng import PerSampleRng

MOSAIC_TILES = slice(0, 4)
MIXUP_TILES = slice(4, 8)
CUTMIX_TILE = 8
CUTOUT_TILE = 9
ERASE_TILE = 10
TILE_COUNT = 11

# Fractions of the input size.
MOSAIC_CENTER_RANGE = {"low": 0.2, "high": 0.8}
CUTMIX_SIZE_RANGE = {"low": 0.3, "high": 0.7}
CUTOUT_SIZE_RANGE = {"low": 0.1, "high": 0.4}


class TileParams(NamedTuple):
    """The tiles of a batch. Each field is [B, TILE_COUNT, ...]."""

    image_indices: np.ndarray  # the source image; CUTOUT_TILE and ERASE_TILE have none
    source_boxes: np.ndarray  # [4] xyxy crop of the source image
    affine_matrices: np.ndarray  # [2, 3] from source pixels to sample pixels
    destination_boxes: np.ndarray  # [4] xyxy in the sample; empty for an inactive tile
    alphas: np.ndarray  # opacity

    @property
    def active_mask(self) -> np.ndarray:
        """[B, TILE_COUNT], true for the tiles that are rendered."""
        boxes = self.destination_boxes
        return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def sample_tile_params(
    image_indices: np.ndarray,
    partner_indices: np.ndarray,
    image_sizes: np.ndarray,
    input_size: tuple[int, int],
    config: AugmentConfig,
    rng: PerSampleRng,
    base_scale: float = 1.0,
) -> TileParams:
    """Sample the tiles of a batch.

    Args:
        image_indices: [B] the main image of each sample.
        partner_indices: [B, TILE_COUNT] the images that mixing augmentations may add.
        image_sizes: [image_count, 2] width and height of every resized image.
        input_size: Width and height of the samples.
        base_scale: `input_size` divided by the size that the images were resized for.
    """
    canvas_size = np.array(input_size)
    source_indices = partner_indices.copy()
    destination_boxes, alphas, is_mosaic = _sample_layout(canvas_size, config, rng)
    # In a mosaic, the main image is in a random quadrant, so that no quadrant is favored.
    quadrants = (rng.uniform() * 4).astype(np.int64) * is_mosaic
    source_indices[np.arange(len(image_indices)), quadrants] = image_indices

    source_sizes = image_sizes[source_indices]
    margins = rng.uniform(TILE_COUNT, 2, 2, high=config.crop) * source_sizes[:, :, None]
    crop_min = margins[:, :, 0].astype(np.int64)
    crop_max = source_sizes - margins[:, :, 1].astype(np.int64)
    crop_scale = (source_sizes / (crop_max - crop_min)).min(-1, keepdims=True)
    scale = base_scale * crop_scale * (1 + config.scale) ** rng.symmetric_uniform(1, TILE_COUNT, 1)
    flip_x = rng.bernoulli(config.flip, TILE_COUNT)
    flip_y = rng.bernoulli(config.flip_vertical, TILE_COUNT)
    signed_scale = np.where(np.stack([flip_x, flip_y], -1), -scale, scale)
    angle = np.radians(rng.symmetric_uniform(config.rotate, TILE_COUNT))
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.stack([cos, -sin, sin, cos], -1).reshape(*angle.shape, 2, 2)
    linear = rotation * signed_scale[..., None, :]

    # A partial tile shows a random region of its image, and a full-size tile shows the center.
    tile_sizes = destination_boxes[..., 2:] - destination_boxes[..., :2]
    is_partial = (tile_sizes < canvas_size).any(-1, keepdims=True)
    shift_range = is_partial * (tile_sizes - (crop_max - crop_min) * scale)
    center = destination_boxes[..., :2] + tile_sizes / 2
    center += shift_range * rng.symmetric_uniform(0.5, TILE_COUNT, 2)
    center += rng.symmetric_uniform(config.translate, TILE_COUNT, 2) * canvas_size
    translation = center - (linear @ ((crop_min + crop_max) / 2)[..., None])[..., 0]
    return TileParams(
        image_indices=source_indices,
        source_boxes=np.concatenate([crop_min, crop_max], -1),
        affine_matrices=np.concatenate([linear, translation.round()[..., None]], -1),
        destination_boxes=destination_boxes,
        alphas=alphas,
    )


def _sample_layout(
    canvas_size: np.ndarray, config: AugmentConfig, rng: PerSampleRng
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the destination boxes and alphas of all tiles, and a [B] mask of the mosaics."""
    is_mosaic = rng.bernoulli(config.mosaic)
    has_mixup = rng.bernoulli(config.mixup)
    boxes = np.zeros((len(is_mosaic), TILE_COUNT, 4), np.int64)
    is_past_center = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)  # per quadrant, in x and y
    for tiles, is_active in ((MOSAIC_TILES, np.ones_like(is_mosaic)), (MIXUP_TILES, has_mixup)):
        fractions = np.where(is_mosaic[:, None], rng.uniform(2, **MOSAIC_CENTER_RANGE), 1)
        center = (fractions * canvas_size)[:, None]
        boxes[:, tiles, :2] = np.where(is_past_center, center, 0)
        boxes[:, tiles, 2:] = np.where(is_past_center, canvas_size, center)
        boxes[~is_active, tiles, 2:] = 0
    for tile, probability, size_range in (
        (CUTMIX_TILE, config.cutmix, CUTMIX_SIZE_RANGE),
        (CUTOUT_TILE, config.cutout, CUTOUT_SIZE_RANGE),
        (ERASE_TILE, config.erase, CUTOUT_SIZE_RANGE),
    ):
        size = rng.uniform(2, **size_range) * canvas_size
        top_left = rng.uniform(2) * (canvas_size - size)
        is_active = rng.bernoulli(probability, 1)
        boxes[:, tile] = np.where(is_active, np.concatenate([top_left, top_left + size], -1), 0)
    alphas = np.ones((len(is_mosaic), TILE_COUNT))
    seeds = rng.sample_seeds()
    for sample_index in np.flatnonzero(has_mixup):
        generator = np.random.default_rng(seeds[sample_index])
        alphas[sample_index, MIXUP_TILES] = generator.beta(config.mixup_beta, config.mixup_beta)
    return boxes, alphas, is_mosaic
