import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

import yolo4
from yolo4.config.loading import load_config
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.inference.tta import InputImage, count_views, make_views


@pytest.fixture(scope="module")
def baseline_metrics(trained_run):
    return yolo4.evaluate(trained_run, trained_run.folder / "data")


def test_tiling_detects_each_object_of_a_large_image_once(trained_run):
    split = load_dataset(trained_run.folder / "data").get_split("val")
    images = [read_image(image.path) for image in split.images[:30]]
    montage = np.vstack([np.hstack(images[row * 6 : row * 6 + 6]) for row in range(5)])
    object_mask = split.image_indices < 30
    rows, columns = np.divmod(split.image_indices[object_mask], 6)
    target_boxes = split.boxes[object_mask] + 256 * np.stack([columns, rows, columns, rows], 1)

    def compute_matches(*overrides):
        detector = yolo4.load(trained_run, overrides=["nms.score=0.4", *overrides])
        (detections,) = detector.predict(montage)
        return box_iou(torch.tensor(target_boxes), torch.tensor(detections.boxes)).numpy() > 0.6

    assert compute_matches().any(1).mean() < 0.3
    tiled_matches = compute_matches("inference.tile=256")
    assert tiled_matches.any(1).mean() > 0.9  # recall
    assert tiled_matches.any(0).mean() > 0.9  # precision


@given(st.integers(64, 900), st.integers(64, 900), st.integers(64, 300), st.randoms())
def test_every_box_is_reported_by_some_view(width, height, tile_size, random):
    overrides = ["data.size=64", f"inference.tile={tile_size}", "inference.flip=on"]
    config = load_config("small", overrides)
    x1, x2 = sorted(random.sample(range(width + 1), 2))
    y1, y2 = sorted(random.sample(range(height + 1), 2))
    box = np.array([x1, y1, x2, y2])
    image = InputImage.from_pixels(np.zeros((height, width, 3), np.uint8))
    views = list(make_views(image, config))
    assert len(views) == count_views(image, config)
    reported_boxes = []
    for view in views:
        top_left, bottom_right = np.reshape(view.window, (2, 2))
        size = np.array([view.pixels.shape[1], view.pixels.shape[0]])
        fractions = (box.reshape(2, 2) - top_left) / (bottom_right - top_left)
        if view.is_flipped:
            fractions[:, 0] = 1 - fractions[::-1, 0]
        input_box = fractions * size + (view.padded_size - size) // 2
        boxes, keep = view.map_boxes_to_image(input_box.reshape(1, 4))
        reported_boxes += list(boxes[keep])
    assert reported_boxes
    np.testing.assert_allclose(reported_boxes, [box] * len(reported_boxes), atol=1e-3)


@pytest.mark.parametrize(
    "override", ["inference.flip=on", "inference.scales=1,1.2", "inference.tile=200"]
)
def test_extra_views_change_the_detections_and_preserve_ap(trained_run, baseline_metrics, override):
    metrics = yolo4.evaluate(trained_run, trained_run.folder / "data", overrides=[override])
    assert metrics["AP"] != baseline_metrics["AP"]
    assert metrics["AP50"] > baseline_metrics["AP50"] - 0.05
