"""A box loss and an assigner."""

import torch
from torch import Tensor

from yolo4.losses import Assignment, resolve_conflicts
from yolo4.models import AssignmentCandidates, HeadOutputs, PriorGrid
from yolo4.structures.targets import Targets


def compute_wasserstein_loss(predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return 1 − exp(−distance / 16 pixels), for boxes that are modeled as Gaussians."""
    errors = predicted_boxes - target_boxes
    center_errors = (errors[:, :2] + errors[:, 2:]) / 2
    half_size_errors = (errors[:, 2:] - errors[:, :2]) / 2
    distances = torch.cat([center_errors, half_size_errors], 1).norm(dim=1)
    return 1 - (-distances / 16).exp()


def assign_center_cells(
    outputs: HeadOutputs, targets: Targets, grid: PriorGrid, candidates: AssignmentCandidates
) -> Assignment:
    """Select every prior in the cell of a target's center. The smaller target wins a conflict."""
    assignment = Assignment(candidates.indices[:, :, 0], candidates.valid_mask[:, :, 0])
    areas = (targets.boxes[..., 2:] - targets.boxes[..., :2]).prod(-1, keepdim=True)
    return resolve_conflicts(assignment, (1 / (1 + areas)).expand_as(assignment.indices), grid)
