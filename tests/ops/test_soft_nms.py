import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, distance_box_iou

from tests.helpers import make_random_boxes
from yolo4.config.schema import NmsConfig
from yolo4.inference.postprocess import BatchedDetections, apply_nms

MIN_SCORE = 0.05
IOU_THRESHOLD = 0.3


def make_candidates(seed, box_count):
    generator = torch.Generator().manual_seed(seed)
    boxes = make_random_boxes(generator, 2, box_count).double()
    scores = torch.rand(2, box_count, generator=generator).double().sort(descending=True).values
    labels = torch.randint(2, (2, box_count), generator=generator)
    variances = torch.rand(2, box_count, 4, generator=generator).double() + 0.01
    return BatchedDetections(boxes, scores, labels, scores > MIN_SCORE, variances)


def run_sequential_soft_nms(boxes, scores, labels, kind, max_detections):
    """Return the final scores of the selected boxes by index, in the order of selection."""
    ious = box_iou(boxes, boxes)
    center_penalties = (ious - distance_box_iou(boxes, boxes)).tolist()
    ious, labels = ious.tolist(), labels.tolist()
    remaining = {i: score for i, score in enumerate(scores.tolist()) if score > MIN_SCORE}
    selected = {}
    while remaining and len(selected) < max_detections:
        best = max(remaining, key=remaining.get)
        selected[best] = remaining.pop(best)
        for other in [i for i in remaining if labels[i] == labels[best]]:
            iou = ious[best][other]
            factor = math.exp(-(iou**2) / 0.5)
            if kind == "soft_linear":
                factor = 1 - iou if iou > IOU_THRESHOLD else 1
            elif kind == "soft_diou":
                factor = min(1, factor + max(0, center_penalties[best][other]) ** 0.6)
            remaining[other] *= factor
        remaining = {i: score for i, score in remaining.items() if score > MIN_SCORE}
    return selected


@pytest.mark.parametrize("kind", ["soft_linear", "soft_gaussian", "soft_diou"])
@given(st.integers(0, 999), st.sampled_from([0, 1, 20, 60, 200]), st.sampled_from([5, 300]))
def test_soft_nms_matches_the_sequential_algorithm(kind, seed, box_count, max_detections):
    candidates = make_candidates(seed, box_count)
    config = NmsConfig(kind=kind, iou=IOU_THRESHOLD, max_detections=max_detections)
    actual = apply_nms(candidates, config, MIN_SCORE)
    for index, keep_mask in enumerate(actual.keep):
        boxes = candidates.boxes[index]
        expected = run_sequential_soft_nms(
            boxes, candidates.scores[index], candidates.labels[index], kind, max_detections
        )
        actual_scores = actual.scores[index, keep_mask].tolist()
        assert actual_scores == pytest.approx(list(expected.values()), abs=1e-5)
        assert torch.equal(actual.boxes[index, keep_mask], boxes[list(expected)])


@pytest.mark.parametrize(("has_variances", "sigma"), [(True, 0.02), (False, 0.05)])
def test_box_voting_matches_the_weighted_mean_formula(has_variances, sigma):
    candidates = make_candidates(0, 300)
    if has_variances:
        vote_weights = 1 / candidates.variances[0]
    else:
        vote_weights = candidates.scores[0, :, None]
        candidates = candidates._replace(variances=None)
    unvoted = apply_nms(candidates, NmsConfig(iou=0.5))
    voted = apply_nms(candidates, NmsConfig(iou=0.5, voting=True))
    assert torch.equal(voted.scores[voted.keep], unvoted.scores[unvoted.keep])
    kept_boxes = unvoted.boxes[0, unvoted.keep[0]]
    kept_labels = unvoted.labels[0, unvoted.keep[0]]
    for box, label, actual in zip(kept_boxes, kept_labels, voted.boxes[0], strict=False):
        ious = box_iou(box[None], candidates.boxes[0])[0]
        voter_mask = candidates.keep[0] & (candidates.labels[0] == label) & (ious > 0)
        weights = (-((1 - ious[voter_mask]) ** 2) / sigma).exp()[:, None] * vote_weights[voter_mask]
        expected = (weights * candidates.boxes[0, voter_mask]).sum(0) / weights.sum(0)
        torch.testing.assert_close(actual, expected)


def test_box_voting_does_not_move_a_box_that_ranks_below_the_voters():
    boxes = torch.tensor([[[0.0, 0, 10, 10]] * 25 + [[8.0, 8, 20, 20]]])
    scores = torch.linspace(0.9, 0.1, 26)[None]
    candidates = BatchedDetections(boxes, scores, torch.zeros(1, 26, dtype=torch.long), scores > 0)
    voted = apply_nms(candidates, NmsConfig(voting=True, max_detections=2))
    torch.testing.assert_close(voted.boxes, boxes[:, [0, 25]])
