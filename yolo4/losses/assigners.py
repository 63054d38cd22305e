"""Label assignment: which of the head's candidate priors are positive samples for each target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from yolo4.models.heads.base import AssignmentCandidates
from yolo4.models.heads.prior_grid import PriorGrid
from yolo4.ops.iou import iou, to_center_size, wh_iou
from yolo4.structures.head_outputs import HeadOutputs
from yolo4.structures.targets import Targets


class Assignment(NamedTuple):
    """Up to K positive priors for each of M targets. No prior is positive for two targets."""

    indices: Tensor  # [B, M, K] into the N priors
    positive_mask: Tensor  # [B, M, K]


# It runs without gradients. The candidates of padding targets are invalid.
Assigner = Callable[[HeadOutputs, Targets, PriorGrid, AssignmentCandidates], Assignment]


@dataclass(frozen=True)
class DynamicAssigner:
    """Selects the `top_k` candidates that already predict the target best."""

    top_k: int

    def __call__(
        self,
        outputs: HeadOutputs,
        targets: Targets,
        grid: PriorGrid,
        candidates: AssignmentCandidates,
    ) -> Assignment:
        indices, valid_mask = candidates.indices.flatten(2), candidates.valid_mask.flatten(2)
        ious = iou(grid.decode_boxes(outputs, indices), targets.boxes[:, :, None])
        objectness = outputs.objectness_logits.gather(1, indices.flatten(1)).view_as(indices)
        alignment_metric = ious.square().square() * objectness.float().sigmoid().sqrt()
        top = alignment_metric.masked_fill(~valid_mask, -1).topk(min(self.top_k, indices.shape[-1]))
        assignment = Assignment(indices.gather(2, top.indices), top.values >= 0)
        return resolve_conflicts(assignment, ious.gather(2, top.indices), grid)


@dataclass(frozen=True)
class ShapeAssigner:
    """Selects the prior whose shape best matches the target's, and optionally similar ones.

    Attributes:
        location_count: 1 for the cell of the target's center; 3 adds its nearest two neighbors.
        iou_threshold: Also select priors whose width-height IoU exceeds this.
        max_ratio: Also select priors whose sides are within this factor of the target's.
    """

    location_count: int = 1
    iou_threshold: float | None = None
    max_ratio: float | None = None

    def __call__(
        self,
        outputs: HeadOutputs,
        targets: Targets,
        grid: PriorGrid,
        candidates: AssignmentCandidates,
    ) -> Assignment:
        prior_sizes, device = candidates.prior_sizes, targets.boxes.device
        _, target_sizes = to_center_size(targets.boxes[:, :, None, None])
        shape_ious = wh_iou(target_sizes, prior_sizes)  # [B, M, 1, P]
        best_indices = shape_ious.argmax(-1, keepdim=True)
        is_match = torch.arange(len(prior_sizes), device=device) == best_indices
        if self.iou_threshold is not None:
            is_match = is_match | (shape_ious > self.iou_threshold)
        if self.max_ratio is not None:
            ratios = target_sizes / prior_sizes
            is_match = is_match | (torch.maximum(ratios, 1 / ratios).amax(-1) < self.max_ratio)
        indices = candidates.indices[:, :, : self.location_count]
        positive_mask = candidates.valid_mask[:, :, : self.location_count] & is_match
        # A cell goes to a target whose center it contains, before any that it only neighbors.
        is_center_cell = torch.arange(self.location_count, device=device) == 0
        priorities = shape_ious + is_center_cell[:, None]
        assignment = Assignment(indices.flatten(2), positive_mask.flatten(2))
        return resolve_conflicts(assignment, priorities.flatten(2), grid)


def resolve_conflicts(assignment: Assignment, priorities: Tensor, grid: PriorGrid) -> Assignment:
    """Give each prior to one target: the one with the highest priority, then the later one.

    Args:
        assignment: A prior may be positive for several targets in it.
        priorities: [B, M, K], non-negative.
    """
    indices = assignment.indices
    flat_indices = indices.flatten(1)

    def select_highest(values: Tensor, mask: Tensor) -> Tensor:
        values = torch.where(mask, values, -1).flatten(1)
        maxima = values.new_zeros(len(indices), len(grid.table))
        maxima = maxima.scatter_reduce(1, flat_indices, values, "amax")
        return (values == maxima.gather(1, flat_indices)).view_as(indices)

    has_top_priority = select_highest(priorities, assignment.positive_mask)
    target_indices = torch.arange(indices.shape[1], device=indices.device)[:, None]
    return Assignment(indices, select_highest(target_indices, has_top_priority))
