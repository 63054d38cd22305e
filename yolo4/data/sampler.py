"""Which image each sample of a run shows, and which images are mixed into it.

A sample's position is its index in the run's infinite sequence of shuffled epochs.
"""

from functools import lru_cache

import numpy as np

POOL_BATCH_COUNT = 16  # partners come from this many preceding batches
MOSAIC_TILE_COUNT = 4


def get_image_indices(positions: np.ndarray, image_count: int, seed: int) -> np.ndarray:
    """Return the image at each position. Negative positions precede the first batch."""
    epochs, offsets = np.divmod(positions, image_count)
    indices = np.empty_like(positions)
    for epoch in np.unique(epochs).tolist():
        in_epoch = epochs == epoch
        indices[in_epoch] = _shuffle_epoch(seed, epoch, image_count)[offsets[in_epoch]]
    return indices


def get_partner_positions(
    positions: np.ndarray, uniform: np.ndarray, batch_size: int
) -> np.ndarray:
    """Return [B, T] positions in the pool, for [B] `positions` and [B, T] `uniform` numbers.

    A partner has the sample's own index within an earlier batch, so the same rank has decoded it.
    Each tile of a mosaic samples from a different subset of those batches.
    """
    cycles = (uniform * (POOL_BATCH_COUNT // MOSAIC_TILE_COUNT)).astype(np.int64)
    lags = 1 + MOSAIC_TILE_COUNT * cycles + np.arange(uniform.shape[1]) % MOSAIC_TILE_COUNT
    return positions[:, None] - batch_size * lags


@lru_cache(maxsize=4)
def _shuffle_epoch(seed: int, epoch: int, image_count: int) -> np.ndarray:
    return np.random.default_rng([seed, (1 + epoch) % 2**32]).permutation(image_count)
