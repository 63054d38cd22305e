import colorsys

import numpy as np
import pytest
import torch

from tests.helpers import make_augment_config
from yolo4.config.schema import AugmentConfig
from yolo4.data.transforms.color import apply_color_jitter, sample_color_jitter
from yolo4.data.transforms.rng import PerSampleRng


def test_color_jitter_equals_the_per_pixel_affine_map():
    color_matrices, _ = sample_color_jitter(AugmentConfig(hue=0.3), PerSampleRng(0, 0, 3))
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    expected = (
        np.einsum("bij,bhwj->bihw", color_matrices[..., :3], pixels)
        + color_matrices[..., 3, None, None]
    )
    actual = apply_color_jitter(torch.from_numpy(pixels), torch.from_numpy(color_matrices))
    np.testing.assert_allclose(actual, expected.clip(0, 1), atol=1e-5)


def test_hue_and_saturation_change_their_own_axis_of_yiq():
    color = np.array([150, 110, 90])

    def measure_ratios(**settings):
        color_matrices, _ = sample_color_jitter(
            make_augment_config(**settings), PerSampleRng(0, 0, 1)
        )
        before, after = (
            colorsys.rgb_to_yiq(*c) for c in (color / 255, color_matrices[0] @ [*color, 1])
        )
        return after[0] / before[0], complex(*after[1:]) / complex(*before[1:])

    luma, chroma = measure_ratios(hue=0.3)
    assert (luma, abs(chroma)) == pytest.approx((1, 1), abs=0.02) and abs(np.angle(chroma)) > 0.1
    luma, chroma = measure_ratios(saturation=0.9)
    assert (luma, np.angle(chroma)) == pytest.approx((1, 0), abs=0.02) and abs(chroma - 1) > 0.1
