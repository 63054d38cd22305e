"""Losses between predicted and target boxes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from yolo4.ops.iou import ciou, diou, giou, iou, to_center_size

MIN_IOU = 1e-6  # −ln IoU is infinite for disjoint boxes
MIN_SIDE = 1e-3  # pixels
SMOOTH_L1_BETA = 1 / 9  # as in torchvision's detectors

# From [..., 4] predicted and target boxes and their priors' [..., 1] strides, to [...] losses.
BoxLossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class IouLoss:
    """1 − `iou_function`."""

    iou_function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, predicted_boxes: Tensor, target_boxes: Tensor, strides: Tensor) -> Tensor:
        return 1 - self.iou_function(predicted_boxes, target_boxes)


def compute_log_iou_loss(predicted_boxes: Tensor, target_boxes: Tensor, strides: Tensor) -> Tensor:
    return -iou(predicted_boxes, target_boxes).clamp(min=MIN_IOU).log()


def compute_mse_loss(predicted_boxes: Tensor, target_boxes: Tensor, strides: Tensor) -> Tensor:
    return compute_offset_errors(predicted_boxes, target_boxes, strides).square().mean(-1)


def compute_smooth_l1_loss(
    predicted_boxes: Tensor, target_boxes: Tensor, strides: Tensor
) -> Tensor:
    errors = compute_offset_errors(predicted_boxes, target_boxes, strides)
    losses = functional.smooth_l1_loss(
        errors, torch.zeros_like(errors), reduction="none", beta=SMOOTH_L1_BETA
    )
    return losses.mean(-1)


def compute_offset_errors(predicted_boxes: Tensor, target_boxes: Tensor, strides: Tensor) -> Tensor:
    """Return [..., 4] errors in Darknet's encoding: of the center in cells, and of the log size."""
    centers, sizes = to_center_size(predicted_boxes)
    target_centers, target_sizes = to_center_size(target_boxes)
    log_ratios = sizes.clamp(min=MIN_SIDE).log() - target_sizes.clamp(min=MIN_SIDE).log()
    return torch.cat([(centers - target_centers) / strides, log_ratios], -1)


@dataclass(frozen=True)
class UserBoxLoss:
    """Adapts a `function` from two [N, 4] tensors to [N] losses, which need not handle padding."""

    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, predicted_boxes: Tensor, target_boxes: Tensor, strides: Tensor) -> Tensor:
        # Padding has no area, and a NaN from it would survive its zero weight. It is replaced by
        # two distinct overlapping boxes.
        has_area = (target_boxes[..., 2:] > target_boxes[..., :2]).all(-1, keepdim=True)
        placeholder = torch.arange(4.0, device=target_boxes.device)
        predicted_boxes = torch.where(has_area, predicted_boxes, placeholder)
        target_boxes = torch.where(has_area, target_boxes, placeholder + 1)
        target_boxes = target_boxes.expand_as(predicted_boxes)
        losses = self.function(predicted_boxes.reshape(-1, 4), target_boxes.reshape(-1, 4))
        box_count = predicted_boxes.numel() // 4
        if losses.shape != (box_count,):
            raise ValueError(
                f"the loss of {box_count} boxes has shape {tuple(losses.shape)}; "
                "expected one value for each box"
            )
        return losses.view(predicted_boxes.shape[:-1])


BOX_LOSSES: dict[str, BoxLossFunction] = {
    "ciou": IouLoss(ciou),
    "diou": IouLoss(diou),
    "giou": IouLoss(giou),
    "iou": IouLoss(iou),
    "log_iou": compute_log_iou_loss,
    "mse": compute_mse_loss,
    "smooth_l1": compute_smooth_l1_loss,
}
