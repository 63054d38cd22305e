import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from tests.helpers import make_random_boxes
from yolo4.ops.nms import nms

given_random_cases = given(
    seed=st.integers(0, 2**31),
    box_count=st.integers(0, 600),
    class_count=st.integers(1, 4),
    iou_threshold=st.floats(0.05, 0.9),
    max_detections=st.sampled_from([1, 20, 150, 1000]),
)


def make_random_batch(seed, box_count, class_count):
    generator = torch.Generator().manual_seed(seed)
    boxes = make_random_boxes(generator, 3, box_count).double()
    labels = torch.randint(class_count, (3, box_count), generator=generator)
    valid_counts = torch.tensor([box_count, box_count // 2, 0])
    return boxes, labels, torch.arange(box_count) < valid_counts[:, None]


@given_random_cases
def test_greedy_nms_matches_torchvision(
    seed, box_count, class_count, iou_threshold, max_detections
):
    boxes, labels, valid_mask = make_random_batch(seed, box_count, class_count)
    keep_mask = nms(boxes, labels, valid_mask, iou_threshold, "greedy", max_detections)
    for index, image_mask in enumerate(valid_mask):
        scores = -torch.arange(int(image_mask.sum())).double()
        expected = ops.batched_nms(
            boxes[index, image_mask], scores, labels[index, image_mask], iou_threshold
        )
        assert keep_mask[index].nonzero().flatten().tolist() == expected[:max_detections].tolist()


@pytest.mark.parametrize(
    ("kind", "compute_overlap"), [("greedy", ops.box_iou), ("diou", ops.distance_box_iou)]
)
@given_random_cases
def test_nms_matches_the_sequential_algorithm(
    kind, compute_overlap, seed, box_count, class_count, iou_threshold, max_detections
):
    boxes, labels, valid_mask = make_random_batch(seed, box_count, class_count)
    keep_mask = nms(boxes, labels, valid_mask, iou_threshold, kind, max_detections)
    for index, image_mask in enumerate(valid_mask):
        overlaps = compute_overlap(boxes[index], boxes[index]).tolist()
        classes = labels[index].tolist()
        expected = []
        for j in range(int(image_mask.sum())):
            if all(classes[i] != classes[j] or overlaps[i][j] <= iou_threshold for i in expected):
                expected.append(j)
        assert keep_mask[index].nonzero().flatten().tolist() == expected[:max_detections]


def test_suppressed_box_does_not_suppress_others():
    left = torch.arange(400.0) * 4
    boxes = torch.stack([left, 0 * left, left + 10, 0 * left + 10], -1)[None]
    keep_mask = nms(boxes, torch.zeros(1, 400), torch.ones(1, 400, dtype=torch.bool), 0.3)
    assert keep_mask[0].tolist() == [True, False] * 200
