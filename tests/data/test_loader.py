import multiprocessing
import os
from pathlib import Path

import pytest
import torch

from tests.helpers import build_batches, load_config_with_anchors
from yolo4.config.schema import AugmentConfig, TrainConfig
from yolo4.data import loader
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.loader import CPU, choose_worker_count, iterate_batches
from yolo4.data.sampler import POOL_BATCH_COUNT
from yolo4.data.synthetic import generate_shapes
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.distributed.context import DistributedContext

BATCH_SIZE = 4
BATCH_COUNT = 80
MIXING_OVERRIDES = ("augment.mixup=0.5", "augment.cutmix=0.5")


pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return generate_shapes(tmp_path_factory.mktemp("pool"), 150)


def load_pixels(data, *overrides, worker_count=0, start=0, distributed=DistributedContext()):  # noqa: B008
    config = load_config_with_anchors("data.size=64", f"train.batch={BATCH_SIZE}", *overrides)
    dataset = build_batches(config, data, distributed)
    batches = iterate_batches(dataset, map(BatchRequest, range(start, BATCH_COUNT)), worker_count)
    return [batch.pixels.clone() for batch in batches]


def test_model_inputs_do_not_depend_on_the_worker_count(image_cache):
    dataset = BatchDataset(image_cache, AugmentConfig(noise=0.1), TrainConfig(batch=4), 3)

    def load_inputs(worker_count):
        batches = iterate_batches(dataset, map(BatchRequest, range(4)), worker_count)
        return [prepare_inputs(batch, CPU, torch.float32) for batch in batches]

    torch.testing.assert_close(load_inputs(2), load_inputs(0), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("worker_count", "distributed", "max_decodes_per_sample"),
    [
        (0, DistributedContext(), 1),
        (0, DistributedContext(1, 2, 1, 2), 1),
        (3, DistributedContext(), 1.3),  # two workers may miss the same image
    ],
)
def test_each_sample_costs_about_one_decode(
    data, worker_count, distributed, max_decodes_per_sample, monkeypatch
):
    log = Path("decodes.txt").absolute()
    decode = ImageCache._decode

    def decode_and_log(*arguments):
        with log.open("a") as file:
            file.write(".")
        return decode(*arguments)

    monkeypatch.setattr(ImageCache, "_decode", decode_and_log)
    load_pixels(
        data,
        "data.cache=off",
        *MIXING_OVERRIDES,
        worker_count=worker_count,
        distributed=distributed,
    )
    sample_count = (BATCH_COUNT + POOL_BATCH_COUNT) * BATCH_SIZE // distributed.world_size
    assert 0.8 < len(log.read_text()) / sample_count <= max_decodes_per_sample


@pytest.mark.parametrize(
    "overrides",
    [
        MIXING_OVERRIDES,
        ("augment.rolling_pool=off",),
        ("train.random_shapes=1", "train.dynamic_batch=on"),
    ],
)
@pytest.mark.slow
def test_batches_do_not_depend_on_cache_workers_or_resume(data, overrides):
    expected = load_pixels(data, "data.cache=on", *overrides)
    for cache, worker_count, start in (("off", 0, 0), ("off", 3, 37), ("disk", 2, 5)):
        actual = load_pixels(
            data, f"data.cache={cache}", *overrides, worker_count=worker_count, start=start
        )
        torch.testing.assert_close(actual, expected[start:], atol=0, rtol=0)


def test_shards_of_three_ranks_form_the_single_process_batch(data):
    contexts = [DistributedContext(rank, 3, rank, 3) for rank in range(3)]
    shards = [
        load_pixels(data, "data.cache=off", start=70, distributed=context) for context in contexts
    ]
    actual = [torch.cat(parts) for parts in zip(*shards, strict=True)]
    torch.testing.assert_close(actual, load_pixels(data, start=70), atol=0, rtol=0)


def test_pool_memory_is_released(data):
    descriptor_count = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for _ in range(3):
        load_pixels(data, "data.cache=off", worker_count=1, start=78)
    assert not multiprocessing.active_children()
    assert len(os.listdir("/dev/fd")) <= descriptor_count + 2  # noqa: PTH208


def test_worker_count_is_limited_by_shared_memory(data, monkeypatch, capsys):
    monkeypatch.setattr(loader, "get_available_shared_memory", lambda: 64 << 20)
    dataset = build_batches(load_config_with_anchors("data.cache=off", "train.batch=8"), data)
    assert choose_worker_count(8, CPU, dataset, render_on_gpu=True) == 8
    assert choose_worker_count(8, CPU, dataset) == 2
    assert "64 MiB free, so data.workers is 2 instead of 8" in capsys.readouterr().err
