import itertools
from collections import Counter

import numpy as np
import pytest

from tests.data.helpers import compute_redness, find_mask_box
from yolo4.config.schema import TrainConfig
from yolo4.data.multiscale import MultiScaleSchedule


def test_boxes_match_the_pixels_at_every_input_size(render_rectangles):
    input_sizes = set()
    for batch_index in range(0, 40, 10):
        pixels, boxes, _ = render_rectangles(batch_index, random_shapes=0.4)
        input_sizes.add(pixels[0].shape)
        for image, box in zip(pixels, boxes, strict=True):
            assert np.abs(box - find_mask_box(compute_redness(image) > 0.5)).max() <= 1
    assert len(input_sizes) == 4


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_input_size_changes_every_ten_steps_and_no_sample_is_skipped(dynamic_batch):
    config = TrainConfig(batch=4, accumulate=2, random_shapes=0.4, dynamic_batch=dynamic_batch)
    schedule = MultiScaleSchedule((608, 608), config, 0)
    specs = [schedule[batch_index] for batch_index in range(20 * 14 * 2)]
    for previous, spec in itertools.pairwise(specs):
        assert spec.first_position == previous.first_position + previous.batch_size
    widths = [spec.input_size[0] for spec in specs]
    assert Counter(widths) == dict.fromkeys(range(448, 865, 32), 40)
    for index, (spec, width) in enumerate(zip(specs, widths, strict=True)):
        assert spec.input_size == specs[index - index % 20].input_size
        assert spec.batch_size == (4 * 864**2 // width**2 if dynamic_batch else 4)
