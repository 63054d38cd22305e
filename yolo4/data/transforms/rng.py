"""Per-sample random numbers for the augmentations of a batch."""

import math

import numpy as np

VALUES_PER_SAMPLE = 256


class PerSampleRng:
    """Random numbers that depend only on the seed and on each sample's position in the run.

    Callers consume their numbers even if their augmentation is disabled, so that enabling one
    augmentation never changes the parameters of another.
    """

    def __init__(self, seed: int, first_position: int, sample_count: int):
        bit_generator = np.random.PCG64(seed).advance(first_position * VALUES_PER_SAMPLE)
        self._table = np.random.Generator(bit_generator).random((sample_count, VALUES_PER_SAMPLE))
        self._next_column = 0

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        """Return [sample_count, *shape] uniform numbers in [low, high)."""
        start = self._next_column
        self._next_column += math.prod(shape)
        values = self._table[:, start : self._next_column].reshape(len(self._table), *shape)
        return low + (high - low) * values

    def symmetric_uniform(self, limit: float, *shape: int) -> np.ndarray:
        """Return [sample_count, *shape] uniform numbers in [-limit, limit)."""
        return self.uniform(*shape, low=-limit, high=limit)

    def bernoulli(self, probability: float, *shape: int) -> np.ndarray:
        """Return [sample_count, *shape] booleans that are true with `probability`."""
        return self.uniform(*shape) < probability

    def sample_seeds(self) -> np.ndarray:
        """Return [sample_count] seeds, for augmentations that need a generator of their own."""
        return self.uniform(high=2**53).astype(np.int64)
