import numpy as np
import pytest

from tests.helpers import make_augment_config
from yolo4.data.transforms.geometry import MIXUP_TILES, TILE_COUNT, sample_tile_params
from yolo4.data.transforms.rng import PerSampleRng


@pytest.mark.parametrize("beta", [0.5, 8])
def test_mixup_weight_has_the_moments_of_the_beta_distribution(beta):
    config = make_augment_config(mixup=1, mixup_beta=beta)
    indices = np.zeros((2000, TILE_COUNT), int)
    size = (160, 128)
    rng = PerSampleRng(0, 0, len(indices))
    tiles = sample_tile_params(indices[:, 0], indices, np.array([size]), size, config, rng)
    weights = tiles.alphas[:, MIXUP_TILES.start]
    assert (weights.mean(), weights.var()) == pytest.approx((0.5, 1 / (8 * beta + 4)), rel=0.08)
