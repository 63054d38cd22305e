"""Streams batches from loader workers to the training device."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing

import cv2
import torch
from torch import Tensor

from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.sampler import POOL_BATCH_COUNT
from yolo4.data.transforms.gpu_render import GpuRenderer
from yolo4.data.workers import PREFETCH_FACTOR, iterate_data_loader
from yolo4.errors import UserError
from yolo4.log import log_warning
from yolo4.structures.batch import Batch
from yolo4.system import count_cores, get_available_shared_memory

CPU = torch.device("cpu")
MAX_AUTO_WORKERS = 12


def iterate_batches(
    dataset: BatchDataset,
    requests: Iterable[BatchRequest],
    worker_count: int,
    device: torch.device = CPU,
    render_on_gpu: bool = False,
) -> Generator[Batch, None, None]:
    """Yield the batches of consecutive `requests`, with their pixels on `device`.

    Args:
        worker_count: The number of loader processes. With 0, this process builds the batches.
        render_on_gpu: Render the tiles on `device`. It requires `can_render_on_gpu(dataset)`.

    Raises:
        UserError: If an image is corrupt, or a user's transform fails.
        DataLoaderWorkerError: If a loader process dies.
    """
    # The trainer reads the pool for one batch after it has released that batch's worker.
    dataset.allocate_pool(PREFETCH_FACTOR * worker_count + 1 if worker_count else 0)
    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(tensor: Tensor) -> Tensor:
        return _copy_to_device(tensor, copy_stream) if copy_stream else tensor.to(device)

    renderer = None
    if render_on_gpu:
        shard_size = math.ceil(max(dataset.schedule.batch_sizes) / dataset.distributed.world_size)
        min_capacity = 2 * (POOL_BATCH_COUNT + 1) * shard_size
        byte_counts = dataset.image_cache.byte_counts
        renderer = GpuRenderer(dataset.get_image, upload, byte_counts, min_capacity, device)
    requests = (request._replace(render_on_gpu=render_on_gpu) for request in requests)
    batches = iterate_data_loader(dataset, requests, worker_count, pin_memory=bool(copy_stream))
    # Tiles are too small to parallelize, and OpenCV's threads would compete with PyTorch's.
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        with closing(batches):
            for batch in batches:
                if isinstance(batch, UserError):
                    raise batch
                if renderer and batch.tile_params:
                    yield batch._replace(pixels=renderer.render(batch.tile_params))
                else:
                    yield batch._replace(pixels=upload(batch.pixels))
    finally:
        cv2.setNumThreads(thread_count)


def can_render_on_gpu(dataset: BatchDataset) -> bool:
    """Return whether all enabled augmentations are warps, and uploads need no decoding."""
    config = dataset.config
    cpu_only = (
        config.albumentations,
        config.transforms,
        config.blur,
        config.hide_and_seek,
        config.gridmask,
        config.erase,
    )
    has_decoded_images = config.rolling_pool or dataset.image_cache.is_decoded
    return has_decoded_images and not any(cpu_only)


def choose_worker_count(
    setting: int | str, device: torch.device, dataset: BatchDataset, render_on_gpu: bool = False
) -> int:
    """Resolve `data.workers`, within what /dev/shm can hold of the workers' rendered batches."""
    distributed = dataset.distributed
    if isinstance(setting, int):
        requested_count = setting
    elif device.type == "cuda":
        core_count = count_cores() // distributed.local_world_size
        requested_count = min(MAX_AUTO_WORKERS, max(1, core_count - 2))
    else:
        requested_count = 0
    if render_on_gpu:
        return requested_count
    sizes = zip(dataset.schedule.input_sizes, dataset.schedule.batch_sizes, strict=True)
    batch_bytes = max(3 * math.prod(input_size) * batch_size for input_size, batch_size in sizes)
    machine_bytes = batch_bytes * distributed.local_world_size // distributed.world_size
    available_bytes = get_available_shared_memory()
    max_count = available_bytes // ((PREFETCH_FACTOR + 1) * machine_bytes)
    if requested_count > max_count:
        log_warning(
            f"/dev/shm has {available_bytes >> 20} MiB free, so data.workers is {max_count} "
            f"instead of {requested_count}. In Docker, raise --shm-size."
        )
    return min(requested_count, max_count)


def _copy_to_device(tensor: Tensor, copy_stream: torch.cuda.Stream) -> Tensor:
    """Copy pinned `tensor` on `copy_stream`, so that the copy overlaps the previous step."""
    compute_stream = torch.cuda.current_stream(copy_stream.device)
    with torch.cuda.stream(copy_stream):
        tensor = tensor.to(copy_stream.device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    tensor.record_stream(compute_stream)
    return tensor
