"""Training batches. Each depends only on the seed and its index, whichever process builds it."""

import mmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from yolo4.config.schema import AugmentConfig, Config, TrainConfig
from yolo4.data.dataset import DatasetSplit
from yolo4.data.image_cache import ImageCache
from yolo4.data.image_pool import ImagePool
from yolo4.data.multiscale import BatchSpec, MultiScaleSchedule
from yolo4.data.sampler import POOL_BATCH_COUNT, get_image_indices, get_partner_positions
from yolo4.data.transforms.albumentations import AlbumentationsAdapter
from yolo4.data.transforms.box_transform import TransformedBoxes, transform_boxes
from yolo4.data.transforms.color import sample_color_jitter
from yolo4.data.transforms.custom import CustomTransforms
from yolo4.data.transforms.geometry import CUTOUT_TILE, TILE_COUNT, sample_tile_params
from yolo4.data.transforms.gpu_render import pack_tile_params
from yolo4.data.transforms.occlusion import apply_masks_and_blur
from yolo4.data.transforms.render import render_tiles
from yolo4.data.transforms.rng import PerSampleRng
from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.errors import UserError
from yolo4.structures.batch import Batch
from yolo4.structures.targets import Targets
from yolo4.system import map_in_threads

# augment.closing=auto takes the longer of the first two, up to that fraction of the run.
NO_MOSAIC_EPOCHS = 10
NO_MOSAIC_BATCHES = 200
MAX_NO_MOSAIC_FRACTION = 0.3
MIXING_KEYS = ("mosaic", "mixup", "cutmix", "cutout", "erase", "hide_and_seek", "gridmask")


class BatchRequest(NamedTuple):
    """The key of an item of a `BatchDataset`."""

    batch_index: int  # from the start of the run
    progress: float = 0.0  # the completed fraction of the run
    render_on_gpu: bool = False


class BatchDataset(Dataset[Batch | UserError]):
    """An infinite sequence of batches, which shuffles the images in each epoch."""

    def __init__(
        self,
        image_cache: ImageCache,
        config: AugmentConfig,
        train: TrainConfig,
        seed: int,
        distributed: DistributedContext = SINGLE_PROCESS,
    ):
        """Prepare the augmentations. Each rank of `distributed` builds its shard of every batch.

        Raises:
            UserError: If `train.batch` is less than the world size, or a transform is invalid.
        """
        if train.batch < distributed.world_size:
            raise UserError(
                f"train.batch is {train.batch}, which is less than the number of devices "
                f"({distributed.world_size})."
            )
        self.image_cache = image_cache
        self.seed = seed
        self.distributed = distributed
        self.schedule = MultiScaleSchedule(image_cache.input_size, train, seed)
        if not config.enabled:
            config = config.disable_all()
        self.config = config
        self._no_mosaic_config = config.model_copy(update=dict.fromkeys(MIXING_KEYS, 0.0))
        self._batch_size = train.batch
        self._albumentations = None
        if config.albumentations:
            self._albumentations = AlbumentationsAdapter(config.albumentations, config.min_visible)
        self._custom_transforms = None
        if config.transforms:
            self._custom_transforms = CustomTransforms(config.transforms)
        split = image_cache.split
        self._boxes = split.boxes * np.tile(image_cache.sizes / split.sizes, 2)[split.image_indices]
        self._box_offsets = split.image_indices.searchsorted(np.arange(len(split) + 1))
        self._has_crowds = split.crowd.any()
        self.allocate_pool(prefetched_batch_count=0)

    def allocate_pool(self, prefetched_batch_count: int) -> None:
        """Size the image pool for workers that are up to this many batches ahead of the trainer."""
        self._pool = None
        if self.config.rolling_pool and not self.image_cache.is_decoded:
            batch_count = POOL_BATCH_COUNT + prefetched_batch_count + 1
            capacity = batch_count * max(self.schedule.batch_sizes)
            self._pool = ImagePool(self.image_cache, capacity, shared=prefetched_batch_count > 0)

    def get_image(self, position: int, image_index: int) -> np.ndarray:
        """Return the resized image `image_index`, which is at `position` in the run."""
        if self._pool:
            return self._pool.get_image(position, image_index)
        return self.image_cache[image_index]

    def build_batch(self, request: BatchRequest) -> Batch:
        """Return this rank's shard of the requested batch."""
        spec = self.schedule.get_progressive_spec(request.batch_index, request.progress)
        config = self.config
        if is_no_mosaic_phase(config, request, spec.first_position / len(self.image_cache.split)):
            config = self._no_mosaic_config
        return self._build_batch(spec, config, request.render_on_gpu)

    def build_preview_batch(self, batch_index: int) -> Batch:
        """Return the batch at the full input size, with all mixing augmentations."""
        return self._build_batch(self.schedule[batch_index], self.config, render_on_gpu=False)

    def __getitem__(self, request: BatchRequest) -> Batch | UserError:
        try:
            return self.build_batch(request)
        except UserError as error:  # DataLoader would add the worker's traceback to its message
            return error

    def _build_batch(self, spec: BatchSpec, config: AugmentConfig, render_on_gpu: bool) -> Batch:
        cache = self.image_cache
        rank, world_size = self.distributed.rank, self.distributed.world_size
        start = spec.first_position + spec.batch_size * rank // world_size
        stop = spec.first_position + spec.batch_size * (rank + 1) // world_size
        shard_size = stop - start
        rng = PerSampleRng(self.seed, start, shard_size)
        indices, partner_indices, pool_positions = self._sample_images(np.arange(start, stop), rng)
        base_scale = max(spec.input_size) / max(cache.input_size)
        tiles = sample_tile_params(
            indices, partner_indices, cache.sizes, spec.input_size, config, rng, base_scale
        )
        source_indices = tiles.image_indices[:, :CUTOUT_TILE][tiles.active_mask[:, :CUTOUT_TILE]]
        keys = [(pool_positions.get(i, 0), i) for i in np.unique(source_indices).tolist()]
        images = {index: self.get_image(position, index) for position, index in keys}

        width, height = spec.input_size
        pixels = torch.empty(
            0 if render_on_gpu else shard_size, height, width, 3, dtype=torch.uint8
        )
        tile_params = None
        if render_on_gpu:
            for image in images.values():  # page them in, so the trainer does not wait for the disk
                image.ravel()[:: mmap.PAGESIZE].sum()
            tile_params = pack_tile_params(tiles, keys, cache.sizes, spec.input_size)
        else:
            render_tiles(tiles, images, pixels.numpy())
        targets = transform_boxes(tiles, self._boxes, self._box_offsets)
        targets = apply_masks_and_blur(pixels.numpy(), targets, config, rng)
        seeds = rng.sample_seeds()
        if self._albumentations:
            targets = self._albumentations(pixels.numpy(), targets, seeds)
        if self._custom_transforms:
            targets = self._custom_transforms(pixels.numpy(), targets, seeds)
        color_matrices, noise_std = sample_color_jitter(config, rng)
        stylized_indices = np.flatnonzero(rng.bernoulli(config.style_share if config.style else 0))
        return Batch(
            pixels=pixels,
            color_matrices=torch.from_numpy(color_matrices),
            noise_std=torch.from_numpy(noise_std),
            stylized_indices=torch.from_numpy(stylized_indices),
            styles=torch.from_numpy(rng.uniform()[stylized_indices]),
            seed=int(seeds[0]),
            has_noise=config.noise > 0,
            targets=self._pad_targets(targets, shard_size),
            tile_params=tile_params,
        )

    def _sample_images(
        self, positions: np.ndarray, rng: PerSampleRng
    ) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
        """Return [B] image indices, [B, TILE_COUNT] partner indices, and their pool positions."""
        image_count = len(self.image_cache.split)
        uniform = rng.uniform(TILE_COUNT)
        if not self.config.rolling_pool:
            indices = get_image_indices(positions, image_count, self.seed)
            return indices, (uniform * image_count).astype(np.int64), {}
        partner_positions = get_partner_positions(positions, uniform, self._batch_size)
        all_positions = np.column_stack([partner_positions, positions])
        indices = get_image_indices(all_positions, image_count, self.seed)
        if self._pool:  # decode the main images first: other workers will need them as partners
            keys = zip(positions.tolist(), indices[:, -1].tolist(), strict=True)
            chunk_size = 1 if get_worker_info() else len(positions)
            list(map_in_threads(lambda key: self.get_image(*key), keys, chunk_size))
        pairs = zip(indices.T.ravel().tolist(), all_positions.T.ravel().tolist(), strict=True)
        return indices[:, -1], indices[:, :-1], dict(pairs)

    def _pad_targets(self, targets: TransformedBoxes, batch_size: int) -> Targets:
        split = self.image_cache.split
        is_crowd = split.crowd[targets.object_indices]
        is_target = ~is_crowd & (targets.visible_fractions >= self.config.min_visible - 1e-6)

        def pad_rows(values: np.ndarray, mask: np.ndarray, min_row_count: int) -> Tensor:
            sample_indices = targets.sample_indices[mask]
            rows = np.arange(len(sample_indices)) - sample_indices.searchsorted(sample_indices)
            row_count = max(min_row_count, rows.max(initial=-1) + 1)
            padded = np.zeros((batch_size, row_count, *values.shape[1:]), values.dtype)
            padded[sample_indices, rows] = values[mask]
            return torch.from_numpy(padded)

        # At least two rows, since torch.compile specializes dimensions of size 0 and 1.
        boxes = targets.boxes.astype(np.float32)
        return Targets(
            pad_rows(boxes, is_target, 2),
            pad_rows(split.labels[targets.object_indices], is_target, 2),
            pad_rows(targets.weights.astype(np.float32), is_target, 2),
            pad_rows(boxes, is_crowd, 2 if self._has_crowds else 0),
        )


def build_batch_dataset(
    config: Config, split: DatasetSplit, distributed: DistributedContext = SINGLE_PROCESS
) -> BatchDataset:
    """Return the training batches of `split`, with the image cache that `config.data` selects."""
    cache = ImageCache(split, config.data, distributed.local_world_size, reduced_decoding=True)
    return BatchDataset(cache, config.augment, config.train, config.seed, distributed)


def is_no_mosaic_phase(config: AugmentConfig, request: BatchRequest, epoch: float) -> bool:
    """Return whether a batch at `epoch` is in the last phase of the run, which has no mixing.

    That phase adapts the model to unmixed images within a few epochs. A longer one overfits.
    """
    progress = request.progress
    if config.closing != "auto":
        return config.closing > 0 and progress >= 1 - config.closing
    elapsed_phases = min(epoch / NO_MOSAIC_EPOCHS, request.batch_index / NO_MOSAIC_BATCHES)
    return progress >= 1 - MAX_NO_MOSAIC_FRACTION and elapsed_phases * (1 - progress) <= progress
