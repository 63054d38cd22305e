import itertools

import pytest
import torch

from yolo4.models import CoupledHead, DetectionHead, HeadOutputs, HeadSpec

CPU = torch.device("cpu")
ANCHORS = [[(10, 14), (23, 27)], [(37, 58), (81, 82)]]
SPEC = HeadSpec([8, 8], [0, 0], strides=(16, 32), xy_scales=(1.2, 2.0), class_count=2)


@pytest.mark.parametrize("size_decoding", ["exp", "squared"])
def test_anchor_head_decodes_feature_maps_as_darknet_does(size_decoding):
    head = CoupledHead(SPEC._replace(anchors=ANCHORS, size_decoding=size_decoding))
    feature_maps = [torch.randn(1, 8, 64 // stride, 96 // stride) for stride in SPEC.strides]
    expected_boxes, expected_scores = [], []
    for level, raw_output in enumerate(head.forward_raw(feature_maps)):
        stride, scale = SPEC.strides[level], SPEC.xy_scales[level]
        for row, column in itertools.product(range(64 // stride), range(96 // stride)):
            cell_logits = raw_output[0, :, row, column].view(2, 7)
            for logits, anchor in zip(cell_logits, ANCHORS[level], strict=True):
                offset = scale * logits[:2].sigmoid() - (scale - 1) / 2
                center = (torch.tensor([column, row]) + offset) * stride
                if size_decoding == "squared":
                    size = torch.tensor(anchor) * (2 * logits[2:4].sigmoid()) ** 2
                else:
                    size = torch.tensor(anchor) * logits[2:4].exp()
                expected_boxes.append(torch.cat([center - size / 2, center + size / 2]))
                expected_scores.append(logits[4].sigmoid() * logits[5:].sigmoid())
    boxes, scores, _ = head.build_grid((96, 64), CPU).decode(head(feature_maps))
    torch.testing.assert_close(boxes[0], torch.stack(expected_boxes), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(scores[0], torch.stack(expected_scores))


def test_head_without_anchors_has_one_prior_for_each_cell():
    grid = DetectionHead(SPEC).build_grid((32, 32), CPU)
    outputs = HeadOutputs(torch.zeros(1, 5, 4), torch.zeros(1, 5), torch.zeros(1, 5, 2))
    cells = [[0, 0, 16, 16], [16, 0, 32, 16], [0, 16, 16, 32], [16, 16, 32, 32], [0, 0, 32, 32]]
    assert grid.decode_boxes(outputs).tolist() == [cells]


def test_decoding_selected_priors_matches_decoding_all():
    head = CoupledHead(SPEC._replace(anchors=ANCHORS, uncertainty="kl"))
    grid = head.build_grid((64, 64), CPU)
    outputs = head.split_logits(torch.randn(2, len(grid.table), head.channels_per_anchor))
    indices = torch.randint(len(grid.table), (2, 3, 5))
    images = torch.arange(2)[:, None, None]
    expected = [field[images, indices] for field in grid.decode(outputs)]
    torch.testing.assert_close(list(grid.decode(outputs, indices)), expected)
