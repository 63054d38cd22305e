import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from yolo4.data.sampler import POOL_BATCH_COUNT, get_image_indices, get_partner_positions
from yolo4.data.transforms.geometry import MIXUP_TILES, MOSAIC_TILES, TILE_COUNT


@given(st.integers(1, 50), st.integers(-3, 3), st.integers(0, 2**32 - 1))
def test_each_epoch_is_a_permutation(image_count, epoch, seed):
    positions = epoch * image_count + np.arange(image_count)
    assert sorted(get_image_indices(positions, image_count, seed)) == list(range(image_count))


@given(st.integers(1, 64), st.integers(0, 10**9))
def test_partners_are_distinct_and_from_the_same_index_of_recent_batches(batch_size, start):
    positions = start + np.arange(batch_size)
    uniform = np.random.default_rng(start).random((batch_size, TILE_COUNT))
    partners = get_partner_positions(positions, uniform, batch_size)
    lags, remainders = np.divmod(positions[:, None] - partners, batch_size)
    assert not remainders.any() and 1 <= lags.min() <= lags.max() <= POOL_BATCH_COUNT
    assert all(len(set(row[MOSAIC_TILES])) == len(set(row[MIXUP_TILES])) == 4 for row in lags)
