from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.helpers import compute_redness, find_mask_box
from tests.data.transforms import example_transforms
from yolo4 import UserError
from yolo4.config.schema import AugmentConfig, DataConfig, TrainConfig
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.dataset import make_split
from yolo4.data.image_cache import ImageCache
from yolo4.data.loader import CPU, can_render_on_gpu, iterate_batches
from yolo4.data.transforms.device_transforms import prepare_inputs


def get_import_paths(*names):
    return [f"{example_transforms.__name__}:{name}" for name in names]


def make_dataset(image_cache, *names, **settings):
    """Return batches with the default augmentations, and the example transforms `names`."""
    config = AugmentConfig(transforms=get_import_paths(*names), **settings)
    return BatchDataset(image_cache, config, TrainConfig(batch=4), 0)


def load_inputs(dataset, worker_count=0):
    batches = iterate_batches(dataset, map(BatchRequest, range(3)), worker_count)
    return [prepare_inputs(batch, CPU, torch.float32) for batch in batches]


@pytest.mark.parametrize(
    "names", [["flip_horizontally"], ["RandomShift"], ["RandomShift", "flip_horizontally"]]
)
def test_boxes_match_the_transformed_pixels(render_rectangles, names):
    pixels, boxes, _ = render_rectangles(transforms=get_import_paths(*names))
    assert (boxes != render_rectangles().boxes).any()
    for image, box in zip(pixels, boxes, strict=True):
        np.testing.assert_allclose(box, find_mask_box(compute_redness(image) > 0.5), atol=1e-3)


def test_boxes_are_clipped_and_empty_ones_are_dropped(render_rectangles):
    expected = (render_rectangles().boxes - [50, 0, 50, 0]).clip(0)
    has_area = expected[:, 2] > 0
    assert has_area.any() and not has_area.all()
    _, boxes, weights = render_rectangles(transforms=get_import_paths("shift_boxes_left"))
    np.testing.assert_array_equal(weights > 0, has_area)
    np.testing.assert_array_equal(boxes[has_area], expected[has_area])


def test_labels_follow_their_boxes_when_one_is_dropped(image_cache):
    def list_targets(*names):
        targets = (
            make_dataset(image_cache, *names, min_visible=0).build_batch(BatchRequest(0)).targets
        )
        rows = torch.cat([targets.boxes, targets.labels[..., None]], -1)
        return [row[mask].tolist() for row, mask in zip(rows, targets.weights > 0, strict=True)]

    assert list_targets("drop_first_box") == [rows[1:] for rows in list_targets()]


def test_samples_without_boxes_are_transformed(rectangle_cache):
    images = make_split(rectangle_cache.split.images, [])
    background_cache = ImageCache(images, DataConfig(size=64))
    actual = make_dataset(background_cache, "drop_first_box", "flip_horizontally")
    expected = make_dataset(background_cache).build_batch(BatchRequest(0)).pixels.flip(2)
    assert torch.equal(actual.build_batch(BatchRequest(0)).pixels, expected)


def test_other_augmentations_keep_their_parameters(image_cache):
    settings = {"mixup": 0.5, "gridmask": 0.5, "noise": 0.1}
    expected = load_inputs(make_dataset(image_cache, **settings))
    actual = load_inputs(make_dataset(image_cache, "record_rng", **settings))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_rng_is_seeded_per_sample_and_transform(image_cache):
    def record_values(*names):
        example_transforms.rng_values.clear()
        load_inputs(make_dataset(image_cache, *names))
        return list(example_transforms.rng_values)

    assert len(set(record_values("record_rng", "record_rng"))) == 2 * 3 * 4
    assert record_values("RandomShift", "record_rng") == record_values("record_rng")


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("start_method", "worker_count"), [("fork", 2), ("spawn", 1)])
@pytest.mark.slow
def test_batches_do_not_depend_on_workers(image_cache, start_method, worker_count, monkeypatch):
    dataset = make_dataset(image_cache, "RandomShift", "flip_horizontally")
    expected = load_inputs(dataset)
    loader_class = partial(torch.utils.data.DataLoader, multiprocessing_context=start_method)
    monkeypatch.setattr("yolo4.data.workers.DataLoader", loader_class)
    torch.testing.assert_close(load_inputs(dataset, worker_count), expected, atol=0, rtol=0)


def test_transforms_disable_gpu_rendering(image_cache):
    assert not can_render_on_gpu(make_dataset(image_cache, "identity"))
    assert can_render_on_gpu(make_dataset(image_cache, "raise_key_error", enabled=False))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "cannot be imported: AttributeError"),
        ("NeedsArgument", "cannot be instantiated without arguments: TypeError: .*'strength'"),
        ("NotCallable", "has no method __call__"),
    ],
)
def test_invalid_transform_is_rejected_before_the_first_batch(image_cache, name, cause):
    with pytest.raises(UserError, match=rf"^augment\.transforms: \S+:{name} {cause}"):
        make_dataset(image_cache, name)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_exception_becomes_a_user_error(image_cache, worker_count):
    message = r"^augment\.transforms: \S+:raise_key_error raised KeyError: 'density'\.$"
    with pytest.raises(UserError, match=message):
        load_inputs(make_dataset(image_cache, "raise_key_error"), worker_count)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda image, boxes, rng: image, r"a value of type ndarray; expected the pair"),
        (lambda image, boxes, rng: (Image.fromarray(image), boxes), "an image of type Image"),
        (lambda image, boxes, rng: (image / 255, boxes), "a float64 image .* expected uint8"),
        (lambda image, boxes, rng: (image[1:], boxes), r".* \(127, 160, 3\); .* \(128, 160, 3\)"),
        (lambda image, boxes, rng: (image, boxes[1:]), r"boxes of shape \(0, 4\); .* \(1, 4\)"),
        (lambda image, boxes, rng: (image, "boxes"), "boxes that are not an array of numbers"),
        (lambda image, boxes, rng: (image, boxes * np.nan), r"the box \(nan, .* expected finite"),
        (lambda image, boxes, rng: (image, 160 - boxes), "the box .* x1 <= x2"),
    ],
)
def test_invalid_result_raises_a_user_error(render_rectangles, transform, cause, monkeypatch):
    monkeypatch.setattr(example_transforms, "identity", transform)
    with pytest.raises(UserError, match=rf"^augment\.transforms: \S+:identity returned {cause}"):
        render_rectangles(transforms=get_import_paths("identity"))
