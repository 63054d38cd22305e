"""Mosaic batch throughput on one core: from memory, from JPEG files and from the disk cache."""

import itertools
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from benchmarks.harness import BenchmarkContext, repeat_split
from yolo4.config.loading import load_config
from yolo4.data.batches import BatchRequest, build_batch_dataset
from yolo4.data.dataset import DetectionDataset
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.data.loader import CPU, iterate_batches
from yolo4.data.sampler import POOL_BATCH_COUNT
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.device import get_training_dtype
from yolo4.structures.batch import Batch

BATCH_SIZE = 16  # the peer's default
REPEAT_COUNT = 3
ROUND_COUNT = 3  # per repeat
ROUND_SECONDS = 1.5
# The peer keeps 8 batches of decoded images, so a smaller dataset would not be decoded again.
MIN_IMAGE_COUNT = 400
LARGE_IMAGE_SIZE = (4032, 3024)
JPEG_QUALITY = 92
SENSOR_NOISE_STD = 3


def measure_loader(benchmark: BenchmarkContext, data: Path, size: int, caches: list[str]) -> None:
    """Log images per second for each value of `data.cache`, and for the peer if it is given."""
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # the peer inherits it
    dataset = load_dataset(data)
    copy_count = math.ceil(MIN_IMAGE_COUNT / len(dataset.get_split("train")))
    peer_settings = {"imgsz": size, "workers": 0, "device": "cpu"}
    peer_caches = set()
    if benchmark.peer_python:
        peer_settings["data"] = str(benchmark.write_yolo_dataset(dataset, copy_count))
        peer_caches = {"on" if cache == "on" else "off" for cache in caches}
    cache_directory = benchmark.make_directory()
    # By implementation and cache: for each repeat, without and with the conversion to model input.
    throughputs = defaultdict(list)
    for _ in range(REPEAT_COUNT):  # interleaved, to cancel drift in machine speed
        for cache in caches:
            overrides = {"data.size": size, "data.cache": cache, "train.batch": BATCH_SIZE}
            if cache == "disk":
                overrides["data.cache_directory"] = cache_directory
            throughputs["yolo4", cache].append(_measure_cache(dataset, copy_count, overrides))
        for cache in peer_caches:
            settings: dict[str, Any] = peer_settings | {"cache": "ram" if cache == "on" else False}
            result, _ = benchmark.run_peer("loader", "yolo11n.yaml", **settings)
            throughputs["peer", cache].append(result)
    for (implementation, cache), repeats in throughputs.items():
        loader_only, with_conversion = zip(*repeats, strict=True)
        benchmark.log_result(
            "loader",
            data=data.name,
            size=size,
            implementation=implementation,
            cache=cache,
            images_per_second=statistics.median(loader_only),
            per_repeat=[round(throughput, 1) for throughput in loader_only],
            with_conversion=statistics.median(with_conversion),
        )


def generate_large_images(benchmark: BenchmarkContext, data: Path, image_count: int = 24) -> Path:
    """Return a dataset of 12-megapixel JPEGs: `data`'s images enlarged, with sensor noise."""
    dataset = load_dataset(data)
    splits = {name: split.subset(range(image_count)) for name, split in dataset.splits.items()}
    dataset_config = benchmark.write_yolo_dataset(
        DetectionDataset(dataset.source, dataset.classes, splits)
    )
    noise = np.random.default_rng(0).normal(0, SENSOR_NOISE_STD, (*LARGE_IMAGE_SIZE[::-1], 1))
    for path in dataset_config.parent.glob("*/images/*"):
        pixels = cv2.resize(
            read_image(path)[..., ::-1], LARGE_IMAGE_SIZE, interpolation=cv2.INTER_CUBIC
        )
        pixels = (pixels + noise).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return dataset_config.rename(dataset_config.with_name("large-images.yaml"))


def _measure_cache(dataset: DetectionDataset, copy_count: int, overrides: dict) -> list[float]:
    split = repeat_split(dataset.get_split("train"), copy_count)
    with redirect_stdout(None):
        batch_dataset = build_batch_dataset(load_config("small", overrides), split)
    with closing(
        iterate_batches(batch_dataset, map(BatchRequest, itertools.count()), 0)
    ) as batches:
        for _ in range(POOL_BATCH_COUNT):  # the first batches fill the pool
            next(batches)

        def time_round(consume: Callable[[Batch], object]) -> float:
            image_count = 0
            start_time = time.perf_counter()
            while time.perf_counter() < start_time + ROUND_SECONDS:
                consume(next(batches))
                image_count += BATCH_SIZE
            return image_count / (time.perf_counter() - start_time)

        def measure_throughput(consume: Callable[[Batch], object]) -> float:
            return statistics.median(time_round(consume) for _ in range(ROUND_COUNT))

        dtype = get_training_dtype("auto", CPU)
        # The second adds color jitter and the conversion to floats, which a GPU would do.
        consumers = (lambda batch: None, lambda batch: prepare_inputs(batch, CPU, dtype))
        return list(map(measure_throughput, consumers))
