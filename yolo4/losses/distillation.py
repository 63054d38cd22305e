"""Knowledge distillation from a teacher's boxes and scores, so that any detector can teach."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from yolo4.losses.detection_loss import DetectionLoss
from yolo4.models.heads.prior_grid import PriorGrid
from yolo4.ops.indexing import batched_gather
from yolo4.ops.iou import iou
from yolo4.structures.head_outputs import HeadOutputs, Predictions
from yolo4.structures.targets import Targets

MAX_CANDIDATES, MAX_OBJECTS = 256, 64  # for each image, before and after NMS
MIN_SCORE, NMS_IOU_THRESHOLD = 0.05, 0.5
PROBABILITY_EPS = 1e-6


class DistillationTargets(NamedTuple):
    objects: Targets  # the teacher's detections; the weights are their highest class scores
    scores: Tensor  # [B, M, student classes]
    class_mask: Tensor  # [student classes] 1 where the teacher has that class


@torch.no_grad()
def make_distillation_targets(
    predictions: Predictions, teacher_class_indices: Tensor
) -> DistillationTargets:
    """Select the teacher's detections, with a single-pass NMS that keeps every shape static.

    Args:
        teacher_class_indices: [student classes], with −1 for a class that the teacher lacks.
    """
    class_mask = (teacher_class_indices >= 0).float()
    scores = predictions.scores[..., teacher_class_indices] * class_mask
    confidence, indices = scores.amax(-1).topk(min(MAX_CANDIDATES, scores.shape[1]))
    boxes = batched_gather(predictions.boxes, indices)
    is_suppressed = (iou(boxes[:, :, None], boxes[:, None]) > NMS_IOU_THRESHOLD).triu(1).any(1)
    confidence = confidence * ~is_suppressed * (confidence > MIN_SCORE)
    confidence, order = confidence.topk(min(MAX_OBJECTS, confidence.shape[1]))
    scores = batched_gather(scores, indices.gather(1, order))
    objects = Targets(batched_gather(boxes, order), scores.argmax(-1), confidence, boxes[:, :0])
    return DistillationTargets(objects, scores, class_mask)


def compute_distillation_loss(
    outputs: HeadOutputs, targets: DistillationTargets, grid: PriorGrid, loss: DetectionLoss
) -> Tensor:
    """Return [3] normalized terms of LOSS_NAMES, with the assigner and box loss of `loss`.

    The box loss is weighted by the teacher's confidence. The class term has its scores as targets.
    """
    indices, positive_mask = loss.assign_targets(outputs, targets.objects, grid)
    predictions = grid.decode(outputs, indices)
    teacher_boxes, strides = targets.objects.boxes[:, :, None], grid.get_priors(indices).strides
    box_losses = loss.box_loss(predictions.boxes, teacher_boxes, strides)
    box_losses = box_losses * targets.objects.weights[..., None]
    # binary_cross_entropy raises on NaN, and a diverged step must reach the trainer's check.
    scores = predictions.scores.nan_to_num(0.5).clamp(PROBABILITY_EPS, 1 - PROBABILITY_EPS)
    teacher_scores = targets.scores[:, :, None].expand_as(scores)
    score_losses = binary_cross_entropy(scores, teacher_scores, reduction="none")
    box_sum = loss.config.box_weight * (positive_mask * box_losses).sum()
    score_sum = (positive_mask * (score_losses * targets.class_mask).sum(-1)).sum()
    sums = torch.stack([box_sum, torch.zeros_like(box_sum), score_sum])
    return loss.config.teacher_weight * sums / positive_mask.sum().clamp(min=len(indices))
