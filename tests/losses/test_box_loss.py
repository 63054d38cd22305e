import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from tests.helpers import make_random_boxes
from yolo4.losses.box_loss import BOX_LOSSES

STRIDE = torch.tensor([8.0])
REFERENCE_LOSSES = {
    "iou": lambda boxes1, boxes2: 1 - ops.box_iou(boxes1, boxes2).diagonal(),
    "log_iou": lambda boxes1, boxes2: -ops.box_iou(boxes1, boxes2).diagonal().clamp(1e-6).log(),
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


@pytest.mark.parametrize("kind", REFERENCE_LOSSES)
@given(seed=st.integers(0, 2**31))
def test_values_and_gradients_match_torchvision(kind, seed):
    predicted, target = make_random_boxes(torch.Generator().manual_seed(seed), 2, 50).double()
    predicted = (predicted + 0.01).requires_grad_()  # equal coordinates have an ambiguous gradient
    actual = BOX_LOSSES[kind](predicted, target, STRIDE)
    expected = REFERENCE_LOSSES[kind](predicted, target)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)
    gradients = [torch.autograd.grad(loss.sum(), predicted)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", BOX_LOSSES)
@pytest.mark.parametrize(
    ("predicted", "target"),
    [
        ([1, 1, 5, 5], [1, 1, 5, 5]),
        ([1, 1, 5, 5], [50, 50, 60, 70]),
        ([3, 3, 3, 3], [1, 1, 5, 5]),
        ([1, 1, 5, 5], [0, 0, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([1, 3, 5, 3], [2, 3, 4, 3]),
    ],
)
def test_gradients_are_finite_for_equal_disjoint_and_empty_boxes(kind, predicted, target):
    predicted = torch.tensor(predicted, dtype=torch.float32, requires_grad=True)
    loss = BOX_LOSSES[kind](predicted, torch.tensor(target).float(), STRIDE)
    loss.backward()
    assert loss.isfinite() and predicted.grad.isfinite().all()


def test_distance_losses_use_cell_offsets_and_log_sizes():
    predicted = torch.tensor([0.0, 0, 16, 8])  # offset by half a cell, and twice as wide
    target = torch.tensor([8.0, 0, 16, 8])
    errors = [0.5, math.log(2)]  # the other two are 0
    expected_mse = sum(error**2 for error in errors) / 4
    expected_smooth_l1 = sum(error - 1 / 18 for error in errors) / 4
    assert BOX_LOSSES["mse"](predicted, target, STRIDE) == pytest.approx(expected_mse)
    assert BOX_LOSSES["smooth_l1"](predicted, target, STRIDE) == pytest.approx(expected_smooth_l1)
