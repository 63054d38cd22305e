"""Assignment against a reference that loops over targets, levels, cells and anchors."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from tests.helpers import ANCHORS, make_random_boxes, make_targets
from tests.losses.examples import SIDE, STRIDES, assign_targets, build_head
from yolo4.config.schema import AssignConfig
from yolo4.losses.factory import ASSIGNERS

TOP_K = 4


def compute_wh_iou(size, anchor):
    intersection = min(size[0], anchor[0]) * min(size[1], anchor[1])
    return intersection / (math.prod(size) + math.prod(anchor) - intersection)


def iterate_candidates(box, xy_scale):
    """Yield each prior's index and anchor, and its cell's L1 distance from the center's cell."""
    offset = 0
    for stride, anchors in zip(STRIDES, ANCHORS, strict=True):
        cell_count = SIDE // stride
        x, y = (box[0] + box[2]) / 2 / stride, (box[1] + box[3]) / 2 / stride
        for row, column in itertools.product(range(cell_count), repeat=2):
            if max(abs(x - column - 0.5), abs(y - row - 0.5)) > xy_scale / 2:
                continue
            distance = abs(column - int(x)) + abs(row - int(y))
            for anchor_index, anchor in enumerate(anchors):
                yield offset + (row * cell_count + column) * 3 + anchor_index, anchor, distance
        offset += cell_count**2 * 3


def compute_reference_priorities(box, ious, objectness, kind, xy_scale):
    """Return the priority of each prior that is positive for `box`, by index."""
    config, candidates = AssignConfig(), list(iterate_candidates(box, xy_scale))
    if kind == "dynamic":
        indices = [index for index, _, _ in candidates]
        indices.sort(key=lambda index: -(ious[index] ** 4) * objectness[index] ** 0.5)
        return {index: ious[index] for index in indices[:TOP_K]}
    size = (box[2] - box[0], box[3] - box[1])
    best_anchor = max(itertools.chain(*ANCHORS), key=lambda anchor: compute_wh_iou(size, anchor))
    priorities = {}
    for index, anchor, distance in candidates:
        shape_iou, is_best = compute_wh_iou(size, anchor), anchor == best_anchor
        ratio = max(max(a / b, b / a) for a, b in zip(size, anchor, strict=True))
        is_positive = {
            "best_anchor": distance == 0 and is_best,
            "iou_threshold": distance == 0 and (is_best or shape_iou > config.iou_threshold),
            "size_ratio": distance <= 1 and (is_best or ratio < config.max_ratio),
        }
        if is_positive[kind]:
            priorities[index] = shape_iou + (distance == 0)
    return priorities


@pytest.mark.parametrize("kind", ASSIGNERS)
@given(seed=st.integers(0, 2**31), xy_scale=st.sampled_from([1.5, 2.0]))
def test_assignment_matches_reference(kind, seed, xy_scale):
    generator = torch.Generator().manual_seed(seed)
    head, grid = build_head(class_count=1, xy_scale=xy_scale)
    logits = torch.randn(1, len(grid.table), 6, generator=generator) / 2
    boxes = make_random_boxes(generator, 1, 8)
    targets = make_targets(boxes, weights=torch.tensor([[1, 0.5, 1, 1, 1, 1, 0, 0]]))
    outputs = head.split_logits(logits)
    ious = box_iou(boxes[0], grid.decode_boxes(outputs)[0]).tolist()
    objectness = outputs.objectness_logits[0].sigmoid().tolist()

    winners = {}  # by prior index: the priority and the index of its target
    for target, box in enumerate(boxes[0, :6].tolist()):
        priorities = compute_reference_priorities(box, ious[target], objectness, kind, xy_scale)
        for index, priority in priorities.items():
            winners[index] = max(winners.get(index, (-1, -1)), (priority, target))

    indices, mask = assign_targets(logits, targets, head, grid, kind=kind, top_k=TOP_K)
    actual = sorted(zip(indices[mask].tolist(), mask.nonzero()[:, 1].tolist(), strict=True))
    assert actual == sorted((index, target) for index, (_, target) in winners.items())


@pytest.mark.parametrize("kind", ASSIGNERS)
@pytest.mark.parametrize(
    "box", [[0, 0, 1, 1], [127, 127, 128, 128], [0, 63, 128, 65], [0, 0, 128, 128]]
)
def test_extreme_box_gets_priors_that_its_duplicate_does_not_share(kind, box):
    head, grid = build_head(class_count=1, xy_scale=1.0)
    logits = torch.zeros(1, len(grid.table), 6)
    indices, mask = assign_targets(logits, make_targets([[box, box]]), head, grid, kind=kind)
    assert 0 < len(indices[mask]) == len(indices[mask].unique())
