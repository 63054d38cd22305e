"""Augmentations of a rendered sample that do not move its boxes: occlusion masks and blur."""

from functools import reduce

import cv2
import numpy as np

from yolo4.config.schema import AugmentConfig
from yolo4.data.images import PAD_VALUE
from yolo4.data.transforms.box_transform import TransformedBoxes
from yolo4.data.transforms.rng import PerSampleRng

HIDE_AND_SEEK_GRID_SIZES = (4, 8, 16)  # cells along each side
GRIDMASK_PERIOD_RANGE = {"low": 1 / 12, "high": 1 / 4}  # fractions of the shorter side
BLUR_SIGMA_RANGE = {"low": 0.5, "high": 2.0}  # pixels


def apply_masks_and_blur(
    pixels: np.ndarray, targets: TransformedBoxes, config: AugmentConfig, rng: PerSampleRng
) -> TransformedBoxes:
    """Apply Gaussian blur, Hide-and-Seek and GridMask in place to `pixels`, [B, H, W, 3] uint8.

    Return `targets`, with weights and visible fractions multiplied by the unmasked fraction.
    """
    has_hide_and_seek = rng.bernoulli(config.hide_and_seek)
    has_gridmask = rng.bernoulli(config.gridmask)
    has_blur = rng.bernoulli(config.blur)
    seeds = rng.sample_seeds()
    sigmas = rng.uniform(**BLUR_SIGMA_RANGE)
    periods = rng.uniform(**GRIDMASK_PERIOD_RANGE)
    phases = rng.uniform(2)
    _, height, width, _ = pixels.shape
    unmasked_fractions = np.ones(len(targets.boxes))
    for index in np.flatnonzero(has_blur):
        cv2.GaussianBlur(pixels[index], (0, 0), sigmas[index], dst=pixels[index])
    for index in np.flatnonzero(has_hide_and_seek | has_gridmask):
        masks = {}  # by fill value
        if has_hide_and_seek[index]:
            masks[PAD_VALUE] = make_hide_and_seek_mask(width, height, seeds[index])
        if has_gridmask[index]:
            masks[0] = make_grid_mask(width, height, periods[index], phases[index])
        for fill_value, mask in masks.items():
            cv2.copyTo(np.full_like(pixels[index], fill_value), mask, pixels[index])
        union = reduce(np.maximum, masks.values())
        in_sample = targets.sample_indices == index
        masked_fractions = _compute_masked_fractions(union, targets.boxes[in_sample])
        unmasked_fractions[in_sample] = 1 - masked_fractions
    return targets._replace(
        weights=targets.weights * unmasked_fractions,
        visible_fractions=targets.visible_fractions * unmasked_fractions,
    )


def make_hide_and_seek_mask(width: int, height: int, seed: int) -> np.ndarray:
    """Return [H, W] uint8 in which each grid cell is 1 with probability 0.5 (Singh, Lee 2017)."""
    generator = np.random.default_rng(seed)
    grid_size = generator.choice(HIDE_AND_SEEK_GRID_SIZES)
    cells = generator.integers(2, size=(grid_size, grid_size), dtype=np.uint8)
    return cv2.resize(cells, (width, height), interpolation=cv2.INTER_NEAREST)


def make_grid_mask(width: int, height: int, period: float, phase: np.ndarray) -> np.ndarray:
    """Return [H, W] uint8 with a square of ones, half a period wide, per period (Chen et al. 2020).

    `period` is a fraction of the shorter side, and `phase` is (x, y) in periods.
    """
    period_pixels = period * min(width, height)
    column_mask = (np.arange(width) / period_pixels + phase[0]) % 1 < 0.5
    row_mask = (np.arange(height) / period_pixels + phase[1]) % 1 < 0.5
    return (row_mask[:, None] & column_mask).view(np.uint8)


def _compute_masked_fractions(mask: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the mean of [H, W] `mask` inside each of the [N, 4] `boxes`."""
    integral = cv2.integral(mask)
    height, width = mask.shape
    top_left = boxes[:, :2].round().astype(int).clip(0, (width - 1, height - 1))
    bottom_right = boxes[:, 2:].round().astype(int).clip(top_left + 1, (width, height))
    x1, y1 = top_left.T
    x2, y2 = bottom_right.T
    masked_areas = integral[y2, x2] - integral[y1, x2] - integral[y2, x1] + integral[y1, x1]
    return masked_areas / ((x2 - x1) * (y2 - y1))
