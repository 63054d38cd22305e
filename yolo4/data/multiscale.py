"""Multi-scale training and progressive resizing: the input size and batch size of each batch."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from yolo4.config.field_types import STRIDE
from yolo4.config.loading import override_config
from yolo4.config.schema import Config, TrainConfig
from yolo4.data.dataset import DatasetSplit
from yolo4.data.validation import compute_box_sizes

STEPS_PER_SIZE = 10  # as in Darknet
RAMP_FRACTION = 0.8  # of the run, after which progressive resizing has reached the full size
MIN_START_FRACTION = 0.4  # of the input size
MIN_START_BOX_SIZE = 9  # pixels, of the median box at the start size


def resolve_start_size(config: Config, split: DatasetSplit, on_cpu: bool) -> Config:
    """Return `config` with `train.start_size=auto` replaced by a fraction of the input size.

    It is below 1 only for a time-limited CPU run, where smaller inputs allow more steps.
    """
    if config.train.start_size != "auto":
        return config
    fraction = 1.0
    is_time_limited = config.train.minutes and config.train.epochs == "auto"
    if on_cpu and is_time_limited and config.model.stride == STRIDE:
        median_size = np.median(np.sqrt(compute_box_sizes(split, config.data).prod(1)))
        fraction = round(float(np.clip(MIN_START_BOX_SIZE / median_size, MIN_START_FRACTION, 1)), 2)
    return override_config(config, {"train.start_size": fraction})


def get_progressive_size(
    input_size: tuple[int, int], config: TrainConfig, progress: float
) -> tuple[int, int]:
    """Return the (width, height) that replaces `input_size` at `progress`, from 0 to 1."""
    start_fraction = 1 if config.start_size == "auto" else config.start_size
    fraction = start_fraction + (1 - start_fraction) * min(1, progress / RAMP_FRACTION)
    width, height = (max(2, round(side * fraction / STRIDE)) * STRIDE for side in input_size)
    return width, height


class BatchSpec(NamedTuple):
    """The input size of a batch, and its range in the run's infinite sequence of samples."""

    input_size: tuple[int, int]  # width, height
    first_position: int
    batch_size: int


class MultiScaleSchedule:
    """Maps a batch index to its `BatchSpec`.

    Each cycle is a permutation of all input sizes, so every cycle has the same sample count.
    """

    def __init__(self, input_size: tuple[int, int], config: TrainConfig, seed: int):
        self._seed = seed
        self._config = config
        self._batches_per_size = STEPS_PER_SIZE * config.accumulate
        base_length = max(input_size) // STRIDE  # of the longer side, in strides
        factor = 1 + config.random_shapes
        lengths = range(max(2, round(base_length / factor)), round(base_length * factor) + 1)
        grid_sizes = [np.array(input_size) * length / max(input_size) for length in lengths]
        self.input_sizes = [
            (max(2, round(width)) * STRIDE, max(2, round(height)) * STRIDE)
            for width, height in grid_sizes
        ]
        max_area = math.prod(self.input_sizes[-1])
        self.batch_sizes = [
            config.batch * max_area // math.prod(size) if config.dynamic_batch else config.batch
            for size in self.input_sizes
        ]

    @property
    def mean_batch_size(self) -> float:
        """The mean batch size over a cycle."""
        return sum(self.batch_sizes) / len(self.batch_sizes)

    def get_progressive_spec(self, batch_index: int, progress: float) -> BatchSpec:
        """Return `self[batch_index]` with progressive resizing at `progress`, from 0 to 1."""
        spec = self[batch_index]
        input_size = get_progressive_size(spec.input_size, self._config, progress)
        return spec._replace(input_size=input_size)

    def __getitem__(self, batch_index: int) -> BatchSpec:
        # A block is a run of consecutive batches with one input size.
        block_index, index_in_block = divmod(batch_index, self._batches_per_size)
        cycle_index, index_in_cycle = divmod(block_index, len(self.input_sizes))
        order = _shuffle_cycle(self._seed, cycle_index, len(self.input_sizes))
        preceding_sum = cycle_index * sum(self.batch_sizes)
        preceding_sum += sum(self.batch_sizes[index] for index in order[:index_in_cycle])
        size_index = order[index_in_cycle]
        batch_size = self.batch_sizes[size_index]
        first_position = preceding_sum * self._batches_per_size + index_in_block * batch_size
        return BatchSpec(self.input_sizes[size_index], first_position, batch_size)


@lru_cache(maxsize=4)
def _shuffle_cycle(seed: int, cycle_index: int, size_count: int) -> list[int]:
    return np.random.default_rng([seed, 0, cycle_index]).permutation(size_count).tolist()
