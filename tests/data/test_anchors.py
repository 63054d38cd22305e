from pathlib import Path

import numpy as np
import pytest

from yolo4.config.schema import DataConfig
from yolo4.data.anchors import fit_anchors
from yolo4.data.dataset import BoxAnnotation, ImageInfo, make_split


def make_box_split(sizes):
    annotations = [BoxAnnotation(0, 0, 0, 0, width, height) for width, height in sizes]
    return make_split([ImageInfo(Path("a.png"), 640, 480)], annotations)


def test_anchors_equal_the_box_sizes_at_the_input_scale():
    sizes = np.array([(10, 10), (10, 40), (60, 15), (50, 50), (200, 60), (200, 200)])
    anchors = fit_anchors(make_box_split(2 * sizes), DataConfig(size=320), level_count=2)
    np.testing.assert_allclose(np.reshape(anchors, (6, 2)), sizes, rtol=0.03)


def test_a_single_box_gives_distinct_anchors_sorted_by_area():
    anchors = np.reshape(fit_anchors(make_box_split([(100, 60)]), DataConfig(size=640), 3), (9, 2))
    assert len(np.unique(anchors, axis=0)) == 9
    assert (np.diff(anchors.prod(1)) > 0).all()
    np.testing.assert_allclose(anchors, [(100, 60)] * 9, rtol=0.25)


@pytest.mark.filterwarnings("error")
def test_an_empty_cluster_keeps_its_initial_center_without_a_warning():
    # The median group has both sizes, so its center is far from every box.
    split = make_box_split([(4, 4), (400, 400)])
    ((small, middle, large),) = fit_anchors(split, DataConfig(size=640), level_count=1)
    np.testing.assert_allclose([small, large], [(4, 4), (400, 400)], rtol=0.03)
    np.testing.assert_allclose(middle, (40, 40), rtol=0.2)
