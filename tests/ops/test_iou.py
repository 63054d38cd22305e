import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from tests.helpers import make_random_boxes
from yolo4.ops.iou import ciou, diou, giou, iou, wh_iou

REFERENCE_LOSSES = {
    iou: lambda boxes1, boxes2: 1 - ops.box_iou(boxes1, boxes2).diagonal(),
    giou: ops.generalized_box_iou_loss,
    diou: ops.distance_box_iou_loss,
    ciou: ops.complete_box_iou_loss,
}
rectangles = st.tuples(*[st.integers(0, 12)] * 4)  # x, y, width, height


@pytest.mark.parametrize("compute_overlap", REFERENCE_LOSSES)
@given(seed=st.integers(0, 2**31))
def test_values_and_gradients_match_torchvision(compute_overlap, seed):
    boxes1, boxes2 = make_random_boxes(torch.Generator().manual_seed(seed), 2, 50).double()
    boxes1 = (boxes1 + 0.01).requires_grad_()  # equal coordinates have an ambiguous gradient
    actual = 1 - compute_overlap(boxes1, boxes2)
    expected = REFERENCE_LOSSES[compute_overlap](boxes1, boxes2)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)
    gradients = [torch.autograd.grad(loss.sum(), boxes1)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)


@given(rectangles, rectangles)
def test_iou_matches_pixel_counts(rectangle1, rectangle2):
    boxes = [[x, y, x + width, y + height] for x, y, width, height in (rectangle1, rectangle2)]
    pixels1, pixels2 = (
        {(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in boxes
    )
    expected = len(pixels1 & pixels2) / max(len(pixels1 | pixels2), 1)
    assert iou(*torch.tensor(boxes).float()) == pytest.approx(expected)


def test_wh_iou_aligns_the_centers():
    assert wh_iou(torch.tensor([2.0, 8]), torch.tensor([4.0, 4])) == pytest.approx(8 / 24)
