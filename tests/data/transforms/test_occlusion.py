import cv2
import numpy as np
import pytest

from tests.data.helpers import compute_redness, find_mask_box


@pytest.mark.parametrize(("key", "mean_fraction"), [("hide_and_seek", 0.5), ("gridmask", 0.75)])
def test_box_weight_is_the_unmasked_fraction_above_min_visible(
    render_rectangles, key, mean_fraction
):
    original = render_rectangles()
    pixels, boxes, weights = render_rectangles(**{key: 1}, min_visible=0.6)
    fractions = compute_redness(pixels).sum((1, 2)) / compute_redness(original.pixels).sum((1, 2))
    np.testing.assert_allclose(weights, np.where(fractions >= 0.6, fractions, 0), atol=1e-5)
    assert weights.any()
    assert (boxes == original.boxes)[weights > 0].all()
    assert fractions.mean() == pytest.approx(mean_fraction, abs=0.1)


def test_gridmask_is_a_regular_grid_over_a_quarter_of_the_image(render_rectangles):
    for mask in (render_rectangles(gridmask=1).pixels == 0).all(-1):
        assert (mask == np.outer(mask.any(1), mask.any(0))).all()
        assert np.ptp(np.diff(np.flatnonzero(np.diff(mask.any(0))))) <= 1
        assert mask.mean() == pytest.approx(0.25, abs=0.06)


def test_erasing_fills_one_box_with_uniform_noise_and_reduces_weights(render_rectangles):
    original = render_rectangles().pixels
    pixels, boxes, weights = render_rectangles(erase=1)
    for before, after, box, weight in zip(
        original, pixels, boxes.astype(int), weights, strict=True
    ):
        changed = (before != after).any(-1)
        x1, y1, x2, y2 = find_mask_box(changed)
        assert changed[y1:y2, x1:x2].all() and after[changed].std() == pytest.approx(73.9, abs=5)
        if weight:
            assert weight == pytest.approx(
                1 - changed[box[1] : box[3], box[0] : box[2]].mean(), abs=0.02
            )


def test_blur_is_gaussian_with_sigma_from_half_to_two_pixels(render_rectangles):
    for before, after in zip(
        render_rectangles().pixels[:4], render_rectangles(blur=1).pixels, strict=False
    ):
        errors = [
            cv2.absdiff(cv2.GaussianBlur(before, (0, 0), sigma), after).max()
            for sigma in np.arange(0.5, 2.01, 0.02)
        ]
        assert min(errors) <= 3 < cv2.absdiff(before, after).max()
