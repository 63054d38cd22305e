"""Negative log-likelihoods that train a head's uncertainty of each box coordinate."""

import math

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from yolo4.losses.box_loss import compute_offset_errors
from yolo4.models.heads.box_coder import KL_UNIT
from yolo4.models.heads.prior_grid import PriorGrid
from yolo4.ops.iou import to_center_size

MIN_LOG_DENSITY = math.log(1e-9)  # outliers beyond it have no gradient


def compute_uncertainty_loss(
    uncertainty_logits: Tensor,
    predicted_boxes: Tensor,
    target_boxes: Tensor,
    strides: Tensor,
    grid: PriorGrid,
) -> Tensor:
    """Return [...] losses for [..., 4] logits and boxes: the mean over the four coordinates."""
    uncertainty = grid.box_coder.decode_uncertainty(uncertainty_logits)
    _, target_sizes = to_center_size(target_boxes)
    if grid.box_coder.uncertainty == "kl":
        # e^−α · smoothL1(d) + α/2 (He et al. 2019), where α is the log variance
        units = KL_UNIT * torch.cat([target_sizes, target_sizes], -1).clamp(min=1)
        errors = (predicted_boxes - target_boxes) / units
        distances = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
        return ((-uncertainty).exp() * distances + uncertainty / 2).mean(-1)
    # −½ (2 − w·h) ln(N + 1e-9) (Choi et al. 2019), where w and h are fractions of the input
    errors, std = compute_offset_errors(predicted_boxes, target_boxes, strides), uncertainty
    log_density = -(errors / std).square() / 2 - (std * math.sqrt(2 * math.pi)).log()
    log_density = torch.logaddexp(log_density, torch.full_like(log_density, MIN_LOG_DENSITY))
    input_size = grid.shapes[0] * grid.strides[0]
    relative_areas = (target_sizes / input_size).prod(-1)
    return -0.5 * (2 - relative_areas) * log_density.mean(-1)
