"""The training loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from yolo4.config.schema import LossConfig
from yolo4.losses.assigners import Assigner, Assignment
from yolo4.losses.box_loss import BoxLossFunction
from yolo4.losses.classification_loss import compute_bce_or_focal_loss, mine_hard_negatives
from yolo4.losses.uncertainty import compute_uncertainty_loss
from yolo4.models.heads.base import DetectionHead
from yolo4.models.heads.prior_grid import PriorGrid, gather_outputs
from yolo4.ops.iou import iou
from yolo4.structures.head_outputs import HeadOutputs
from yolo4.structures.targets import Targets

LOSS_NAMES = ("box", "objectness", "class")
IGNORE_CHUNK_COUNT = 8  # bounds the memory of the [B, M, N] IoU matrix


@dataclass(frozen=True)
class DetectionLoss:
    """The box, objectness and class losses of `head`'s outputs.

    Attributes:
        ignore_iou: A prediction with a higher IoU with any target is not a negative sample.
    """

    head: DetectionHead
    assigner: Assigner
    box_loss: BoxLossFunction
    ignore_iou: float | None
    config: LossConfig

    def __call__(
        self, outputs: HeadOutputs, targets: Targets, grid: PriorGrid
    ) -> tuple[Tensor, Tensor]:
        """Return the [3] weighted sums of LOSS_NAMES, and the scalar that normalizes them.

        Both are additive over the micro-batches and ranks of a step.
        """
        config = self.config
        indices, positive_mask = self.assign_targets(outputs, targets, grid)
        weights = positive_mask * targets.weights[..., None]  # [B, M, K]
        positives, priors = gather_outputs(outputs, indices), grid.get_priors(indices)
        predicted_boxes = grid.box_coder.decode_boxes(positives.box_logits, priors)
        target_boxes = targets.boxes[:, :, None]

        box_losses = config.box_weight * self.box_loss(
            predicted_boxes, target_boxes, priors.strides
        )
        if positives.uncertainty_logits is not None:
            box_losses = box_losses + config.uncertainty_weight * compute_uncertainty_loss(
                positives.uncertainty_logits, predicted_boxes, target_boxes, priors.strides, grid
            )
        class_losses = self._compute_class_losses(positives.class_logits.float(), targets.labels)

        objectness_logits = outputs.objectness_logits.float()
        with torch.no_grad():
            quality = iou(predicted_boxes, target_boxes) if config.objectness_target == "iou" else 1
            objectness_targets = _scatter_to_priors(weights * quality, indices, grid)
            is_positive = _scatter_to_priors(weights, indices, grid) > 0
            is_negative = ~is_positive & ~self._compute_ignore_mask(outputs, targets, grid)
            if config.ohem:
                is_negative = mine_hard_negatives(
                    objectness_logits, is_negative, is_positive, config.ohem
                )
        objectness_losses = compute_bce_or_focal_loss(
            objectness_logits, objectness_targets, config.focal, config.focal_alpha
        )

        sums = [
            (weights * box_losses).sum(),
            config.objectness_weight * (objectness_losses * (is_positive | is_negative)).sum(),
            config.class_weight * (weights * class_losses).sum(),
        ]
        if config.per == "image":
            return torch.stack(sums), weights.new_full((), len(weights))
        return torch.stack(sums), weights.sum()

    @torch.no_grad()
    def assign_targets(self, outputs: HeadOutputs, targets: Targets, grid: PriorGrid) -> Assignment:
        """Run the assigner on the head's candidates."""
        candidates = self.head.find_candidates(targets.boxes, grid)
        valid_mask = candidates.valid_mask & (targets.weights > 0)[..., None, None]
        return self.assigner(outputs, targets, grid, candidates._replace(valid_mask=valid_mask))

    def _compute_class_losses(self, class_logits: Tensor, labels: Tensor) -> Tensor:
        """Return [B, M, K] losses for [B, M, K, classes] logits and [B, M] labels."""
        config = self.config
        is_label = torch.arange(class_logits.shape[-1], device=labels.device) == labels[..., None]
        smoothing = config.label_smoothing / 2
        class_targets = torch.where(is_label, 1 - smoothing, smoothing)[:, :, None]
        return compute_bce_or_focal_loss(
            class_logits, class_targets.expand_as(class_logits), config.focal, config.focal_alpha
        ).sum(-1)

    def _compute_ignore_mask(
        self, outputs: HeadOutputs, targets: Targets, grid: PriorGrid
    ) -> Tensor:
        """Return the [B, N] mask of priors that are in a crowd region, or exceed `ignore_iou`."""
        x, y = grid.get_priors().centers.unbind(-1)
        x1, y1, x2, y2 = targets.crowds[:, :, None].unbind(-1)
        is_in_crowd = ((x > x1) & (x < x2) & (y > y1) & (y < y2)).any(1)
        if self.ignore_iou is None:
            return is_in_crowd
        # Padding has no area, so it overlaps nothing.
        chunks = grid.decode_boxes(outputs).chunk(IGNORE_CHUNK_COUNT, dim=1)
        max_ious = [iou(targets.boxes[:, :, None], chunk[:, None]).amax(1) for chunk in chunks]
        return is_in_crowd | (torch.cat(max_ious, 1) > self.ignore_iou)


def _scatter_to_priors(values: Tensor, indices: Tensor, grid: PriorGrid) -> Tensor:
    """Return the [B, N] sums of [B, M, K] `values` at their priors."""
    zeros = values.new_zeros(len(values), len(grid.table))
    return zeros.scatter_add(1, indices.flatten(1), values.flatten(1))
