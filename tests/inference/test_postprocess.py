import pytest
import torch
from torchvision.ops import batched_nms

from tests.helpers import ANCHORS
from yolo4.config.schema import NmsConfig
from yolo4.inference.postprocess import apply_nms, select_candidates_from_logits
from yolo4.models import CoupledHead, HeadSpec


@pytest.mark.parametrize("min_score", [0.001, 0.3, 1.0])
def test_selection_equals_scoring_every_prior_and_class(min_score):
    head = CoupledHead(HeadSpec([8] * 3, [0] * 3, (8, 16, 32), [2.0] * 3, 3, ANCHORS))
    grid = head.build_grid((64, 64), torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, len(grid.table), head.channels_per_anchor, generator=generator)
    outputs = head.split_logits(logits)
    candidates = select_candidates_from_logits(outputs, grid, min_score)
    actual = apply_nms(candidates, NmsConfig(iou=0.5))
    all_scores = outputs.objectness_logits.sigmoid()[..., None] * outputs.class_logits.sigmoid()
    for index, keep in enumerate(actual.keep):
        prior_indices, labels = (all_scores[index] > min_score).nonzero().T
        boxes = grid.decode_boxes(outputs)[index, prior_indices]
        scores = all_scores[index, prior_indices, labels]
        kept_indices = batched_nms(boxes, scores, labels, 0.5)[:300]
        torch.testing.assert_close(actual.boxes[index, keep], boxes[kept_indices])
        torch.testing.assert_close(actual.scores[index, keep], scores[kept_indices])
        torch.testing.assert_close(actual.labels[index, keep], labels[kept_indices])
