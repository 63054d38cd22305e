"""IoU and its variants, element-wise.

Boxes are [..., 4] xyxy. The two arguments broadcast against each other, and the result is [...].
"""

import math

import torch
from torch import Tensor

EPS = 1e-7


def iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection over union. It is 0 for two empty boxes."""
    intersection, union = _compute_intersection_and_union(boxes1, boxes2)
    return intersection / union


def giou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return IoU minus the uncovered fraction of the enclosing box (Rezatofighi et al. 2019)."""
    intersection, union = _compute_intersection_and_union(boxes1, boxes2)
    width, height = _compute_enclosing_size(boxes1, boxes2)
    enclosing_area = (width * height).clamp(min=EPS)
    return intersection / union - (enclosing_area - union) / enclosing_area


def diou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return IoU − ρ²/c² (Zheng et al. 2020).

    ρ is the distance between the centers, and c is the diagonal of the enclosing box.
    """
    return iou(boxes1, boxes2) - _compute_center_penalty(boxes1, boxes2)


def ciou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return DIoU − αv, where v compares aspect ratios and α is detached (Zheng et al. 2020)."""
    ious = iou(boxes1, boxes2)
    angle_difference = _compute_aspect_angle(boxes1) - _compute_aspect_angle(boxes2)
    v = (4 / math.pi**2) * angle_difference.square()
    alpha = (v / (1 - ious + v).clamp(min=EPS)).detach()
    return ious - _compute_center_penalty(boxes1, boxes2) - alpha * v


def wh_iou(sizes1: Tensor, sizes2: Tensor) -> Tensor:
    """Return the IoU of boxes with a common center, given as [..., 2] widths and heights."""
    width1, height1 = sizes1.unbind(-1)
    width2, height2 = sizes2.unbind(-1)
    intersection = torch.minimum(width1, width2) * torch.minimum(height1, height2)
    return intersection / (width1 * height1 + width2 * height2 - intersection).clamp(min=EPS)


def to_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centers [..., 2] and the sizes [..., 2] of `boxes`."""
    top_left, bottom_right = boxes.chunk(2, dim=-1)
    return (top_left + bottom_right) / 2, bottom_right - top_left


def _compute_intersection_and_union(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    left1, top1, right1, bottom1 = boxes1.unbind(-1)
    left2, top2, right2, bottom2 = boxes2.unbind(-1)
    width = (torch.minimum(right1, right2) - torch.maximum(left1, left2)).relu_()
    height = (torch.minimum(bottom1, bottom2) - torch.maximum(top1, top2)).relu_()
    intersection = width * height
    area1 = (right1 - left1) * (bottom1 - top1)
    area2 = (right2 - left2) * (bottom2 - top2)
    return intersection, (area1 + area2 - intersection).clamp(min=EPS)


def _compute_enclosing_size(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    left1, top1, right1, bottom1 = boxes1.unbind(-1)
    left2, top2, right2, bottom2 = boxes2.unbind(-1)
    width = torch.maximum(right1, right2) - torch.minimum(left1, left2)
    height = torch.maximum(bottom1, bottom2) - torch.minimum(top1, top2)
    return width, height


def _compute_center_penalty(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return DIoU's ρ²/c², computed as (2ρ)² / (4c²) to save the halving of each coordinate."""
    left1, top1, right1, bottom1 = boxes1.unbind(-1)
    left2, top2, right2, bottom2 = boxes2.unbind(-1)
    width, height = _compute_enclosing_size(boxes1, boxes2)
    squared_x_distance = ((left1 + right1) - (left2 + right2)).square()
    squared_y_distance = ((top1 + bottom1) - (top2 + bottom2)).square()
    squared_distance = squared_x_distance + squared_y_distance
    return squared_distance / (4 * (width.square() + height.square())).clamp(min=EPS)


def _compute_aspect_angle(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return torch.atan2(right - left, (bottom - top).clamp(min=EPS))
