"""Compares transformed boxes with the rectangles in the rendered pixels."""

import numpy as np
import pytest

from tests.data.helpers import RECTANGLE_INPUT_SIZE, compute_redness, find_mask_box
from tests.helpers import make_augment_config
from yolo4.data.transforms.box_transform import transform_boxes
from yolo4.data.transforms.geometry import CUTOUT_TILE, TILE_COUNT, sample_tile_params
from yolo4.data.transforms.render import render_tiles
from yolo4.data.transforms.rng import PerSampleRng

SETTINGS = {
    "mosaic": 1,
    "mixup": 1,
    "cutmix": 1,
    "cutout": 1,
    "scale": 0.6,
    "translate": 0.4,
    "crop": 0.3,
    "flip": 0.5,
    "flip_vertical": 0.5,
    "rotate": 180,
}


CASES = {name: {name: value} for name, value in SETTINGS.items()} | {
    "none": {},
    "axis_aligned": SETTINGS | {"rotate": 0},
    "all": SETTINGS,
}


def render_single_tile(tiles, tile_index, image_cache):
    """Return the redness and the boxes of a sample in which every other tile is uniformly gray."""
    is_selected = np.arange(TILE_COUNT) == tile_index
    image_index = tiles.image_indices[0, tile_index]
    images = {image_index: image_cache[image_index], -1: np.full((200, 200, 3), 128, np.uint8)}
    width, height = RECTANGLE_INPUT_SIZE
    pixels = np.zeros((1, height, width, 3), np.uint8)
    image_indices = np.where(is_selected, tiles.image_indices, -1)
    render_tiles(tiles._replace(image_indices=image_indices), images, pixels)
    source_boxes = np.where(is_selected[:, None], tiles.source_boxes, 0)
    offsets = np.arange(len(image_cache.split) + 1)
    targets = transform_boxes(
        tiles._replace(source_boxes=source_boxes), image_cache.split.boxes, offsets
    )
    return compute_redness(pixels[0]), targets


@pytest.mark.parametrize("case", CASES)
def test_each_box_is_within_a_pixel_of_its_rectangle(rectangle_cache, case):
    config = make_augment_config(**CASES[case], mixup_beta=50)  # so that both weights are near 0.5
    image_count = len(rectangle_cache.split)
    checked_count = 0
    for position in range(60):
        image_indices = np.array([position % image_count])
        rng = PerSampleRng(0, position, 1)
        partner_indices = (rng.uniform(TILE_COUNT) * image_count).astype(np.int64)
        tiles = sample_tile_params(
            image_indices, partner_indices, rectangle_cache.sizes, RECTANGLE_INPUT_SIZE, config, rng
        )
        for tile_index in np.flatnonzero(tiles.active_mask[0, :CUTOUT_TILE]):
            redness, targets = render_single_tile(tiles, tile_index, rectangle_cache)
            if not len(targets.boxes):  # occluded, or too thin
                if redness.any():
                    x1, y1, x2, y2 = find_mask_box(redness >= redness.max())
                    assert min(x2 - x1, y2 - y1) <= 3
                continue
            if redness.max() < 0.3:  # only a corner, between pixel centers
                assert targets.visible_fractions[0] < 0.02
                continue
            (box,) = targets.boxes
            inner_box = find_mask_box(redness > redness.max() / 2)
            if config.rotate:
                # A rotated edge can leave a wedge that is too thin to color a pixel fully.
                outer_box = find_mask_box(redness > 0.01)
                assert ((box - inner_box) * [1, 1, -1, -1] <= 1).all()
                assert ((outer_box - box) * [1, 1, -1, -1] <= 1).all()
            else:
                assert np.abs(box - inner_box).max() <= 1
                box_size = box[2:] - box[:2]
                if box_size.min() > 12:
                    expected_weight = redness.sum() / box_size.prod()
                    assert targets.weights[0] == pytest.approx(expected_weight, abs=0.05)
            checked_count += 1
    assert checked_count >= 40
