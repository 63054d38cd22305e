from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from tests.helpers import make_augment_config
from yolo4.config.schema import AugmentConfig, DataConfig, TrainConfig
from yolo4.data.batches import BatchDataset, BatchRequest, is_no_mosaic_phase
from yolo4.data.image_cache import ImageCache
from yolo4.data.loader import CPU
from yolo4.data.transforms.device_transforms import prepare_inputs

AUGMENTATION_KEYS = [
    key
    for key, value in make_augment_config()
    if value == 0 and key not in ("closing", "min_visible", "style_share")
]


def render_images(image_cache, batch_index=0, progress=0.0, batch_size=8, **settings):
    config = make_augment_config(**settings)
    dataset = BatchDataset(image_cache, config, TrainConfig(batch=batch_size), 0)
    batch = dataset.build_batch(BatchRequest(batch_index, progress))
    images, _ = prepare_inputs(batch, CPU, torch.float32)
    return images


@pytest.mark.parametrize("key", AUGMENTATION_KEYS)
def test_every_augmentation_changes_the_pixels(image_cache, key):
    augmented = render_images(image_cache, **{key: 0.45})
    assert (augmented - render_images(image_cache)).abs().max() > 0.05
    assert 0 <= augmented.min() <= augmented.max() <= 1


def test_unaugmented_epoch_has_each_image_once(image_cache):
    dataset = BatchDataset(image_cache, AugmentConfig(enabled=False), TrainConfig(batch=20), 0)
    images, targets = prepare_inputs(dataset.build_batch(BatchRequest(0)), CPU, torch.float32)
    next_images, _ = prepare_inputs(dataset.build_batch(BatchRequest(1)), CPU, torch.float32)
    actual = (images * 255).round().byte().permute(0, 2, 3, 1).numpy()
    expected = [image_cache[index] for index in range(20)]
    assert sorted(map(np.ndarray.tobytes, actual)) == sorted(map(np.ndarray.tobytes, expected))
    assert (targets.weights > 0).sum() == len(image_cache.split.boxes)
    assert not torch.equal(images, next_images)


def test_without_the_rolling_pool_a_sample_does_not_depend_on_the_batch_size(image_cache):
    settings = {"rolling_pool": False, "mosaic": 0.5, "mixup": 0.5, "scale": 0.5, "hue": 0.1}
    full_batch = render_images(image_cache, batch_size=8, **settings)
    second_half = render_images(image_cache, batch_index=1, batch_size=4, **settings)
    torch.testing.assert_close(second_half, full_batch[4:])


def test_enabling_an_augmentation_does_not_change_the_parameters_of_others(image_cache):
    baseline = render_images(image_cache, mosaic=1, scale=0.5)
    with_cutout = render_images(image_cache, mosaic=1, scale=0.5, cutout=1)
    assert ((baseline == with_cutout) | (with_cutout == 0)).all()


def test_no_mosaic_phase_disables_mixing(image_cache):
    settings = {"mosaic": 1, "mixup": 1, "cutmix": 1, "cutout": 1, "closing": 0.2}
    unaugmented = render_images(image_cache)
    assert torch.equal(render_images(image_cache, progress=0.85, **settings), unaugmented)
    assert not torch.equal(render_images(image_cache, progress=0.75, **settings), unaugmented)


@pytest.mark.parametrize("render_on_gpu", [False, True])
def test_pickled_batch_fits_in_one_atomic_pipe_write(image_cache, render_on_gpu):
    """Otherwise, a worker that is killed could leave a partial message in the queue."""
    dataset = BatchDataset(image_cache, AugmentConfig(), TrainConfig(batch=64), 0)
    batch = dataset.build_batch(BatchRequest(0, render_on_gpu=render_on_gpu))
    message = ForkingPickler.dumps(batch)
    assert len(ForkingPickler.loads(message).color_matrices) == 64
    assert len(message) < 4000  # PIPE_BUF


def test_crowd_regions_are_separate_from_targets(image_cache):
    is_crowd = np.arange(len(image_cache.split.boxes)) % 3 == 0
    crowd_cache = ImageCache(replace(image_cache.split, crowd=is_crowd), DataConfig(size=64))
    dataset = BatchDataset(crowd_cache, AugmentConfig(enabled=False), TrainConfig(batch=20), 0)
    targets = dataset.build_batch(BatchRequest(0)).targets
    assert (targets.weights > 0).sum() == (~is_crowd).sum()
    assert (targets.crowds[..., 2] > 0).sum() == is_crowd.sum()


def test_boxes_below_min_visible_are_dropped(rectangle_cache):
    def count_targets(min_visible):
        config = make_augment_config(cutmix=1, min_visible=min_visible)
        dataset = BatchDataset(rectangle_cache, config, TrainConfig(batch=64), 0)
        return dataset.build_batch(BatchRequest(0)).targets.weights.count_nonzero()

    assert count_targets(0) > count_targets(0.5) > count_targets(1) > 0


@pytest.mark.parametrize(
    ("epoch_count", "batches_per_epoch", "no_mosaic_epoch_count"),
    [(10, 50, 3), (30, 50, 9), (100, 50, 10), (1000, 50, 10), (1000, 1, 200), (100, 1, 30)],
)
def test_automatic_no_mosaic_phase_length(epoch_count, batches_per_epoch, no_mosaic_epoch_count):
    phases = [
        bool(
            is_no_mosaic_phase(
                AugmentConfig(), BatchRequest(epoch * batches_per_epoch, epoch / epoch_count), epoch
            )
        )
        for epoch in np.arange(epoch_count) + 0.5
    ]
    assert (
        phases == [False] * (epoch_count - no_mosaic_epoch_count) + [True] * no_mosaic_epoch_count
    )
