"""Candidate selection and non-maximum suppression (NMS)."""

from typing import NamedTuple

from torch import Tensor

from yolo4.config.schema import NmsConfig
from yolo4.models.heads.prior_grid import PriorGrid
from yolo4.ops.indexing import batched_gather
from yolo4.ops.nms import nms
from yolo4.ops.soft_nms import apply_box_voting, soft_nms
from yolo4.structures.head_outputs import HeadOutputs, Predictions

MAX_CANDIDATES = 30_000  # for each image, before NMS
VOTERS_PER_DETECTION = 10  # about the number of positive priors of an object
VARIANCE_VOTING_SIGMA = 0.02
SCORE_VOTING_SIGMA = 0.05


class BatchedDetections(NamedTuple):
    """Each image's boxes by descending score, padded to the largest count in the batch."""

    boxes: Tensor  # [B, K, 4] xyxy
    scores: Tensor  # [B, K]
    labels: Tensor  # [B, K]
    keep: Tensor  # [B, K] False for padding and for suppressed boxes
    variances: Tensor | None = None  # [B, K, 4], before NMS only


def select_candidates_from_logits(
    outputs: HeadOutputs, grid: PriorGrid, min_score: float
) -> BatchedDetections:
    """Return what `select_candidates` does, but decode only the priors that can pass."""
    # No score exceeds its objectness, so most priors are dropped before their classes are decoded.
    _, indices = _select_top_scores(outputs.objectness_logits.float().sigmoid(), min_score)
    return select_candidates(grid.decode(outputs, indices), min_score)


def select_candidates(predictions: Predictions, min_score: float) -> BatchedDetections:
    """Return a candidate for each pair of a box and a class whose score exceeds `min_score`."""
    class_count = predictions.scores.shape[-1]
    scores, flat_indices = _select_top_scores(predictions.scores.flatten(1), min_score)
    box_indices = flat_indices // class_count
    labels = flat_indices % class_count
    boxes = batched_gather(predictions.boxes, box_indices)
    variances = predictions.variances
    if variances is not None:
        variances = batched_gather(variances, box_indices)
    return BatchedDetections(boxes, scores, labels, scores > min_score, variances)


def apply_nms(
    candidates: BatchedDetections, config: NmsConfig, min_score: float = 0.0
) -> BatchedDetections:
    """Apply the per-class NMS and box voting of `config`.

    Args:
        min_score: Soft-NMS drops a box whose score decays below it.
    """
    boxes, scores, labels, valid_mask, _ = candidates
    if config.kind in ("greedy", "diou"):
        keep = nms(boxes, labels, valid_mask, config.iou, config.kind, config.max_detections)
        if not config.voting:
            return BatchedDetections(boxes, scores, labels, keep)
        scores = scores * keep
    else:
        scores = soft_nms(boxes, scores * valid_mask, labels, min_score, config)
    max_count = min(int((scores > 0).sum(1).max()), config.max_detections)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :max_count]
    boxes = batched_gather(boxes, order)
    scores = scores.gather(1, order)
    labels = labels.gather(1, order)
    if config.voting:
        voter_count = VOTERS_PER_DETECTION * config.max_detections
        voted_boxes = _compute_voted_boxes(boxes, labels, candidates, voter_count)
        # A box that is not itself a voter would be replaced by any voter that overlaps it.
        boxes = voted_boxes.where(order[..., None] < voter_count, boxes)
    return BatchedDetections(boxes, scores, labels, scores > 0)


def _compute_voted_boxes(
    boxes: Tensor, labels: Tensor, candidates: BatchedDetections, voter_count: int
) -> Tensor:
    """Average the top candidates, weighted by inverse variance if they have one, or by score."""
    voter_boxes = candidates.boxes[:, :voter_count]
    voter_labels = candidates.labels[:, :voter_count]
    valid_mask = candidates.keep[:, :voter_count, None]
    if candidates.variances is None:
        weights = (candidates.scores[:, :voter_count, None] * valid_mask).expand_as(voter_boxes)
        sigma = SCORE_VOTING_SIGMA
    else:
        weights = valid_mask / candidates.variances[:, :voter_count]
        sigma = VARIANCE_VOTING_SIGMA
    return apply_box_voting(boxes, labels, voter_boxes, voter_labels, weights, sigma)


def _select_top_scores(scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return each row's top K values and indices. K is the largest count above `threshold`."""
    max_count = int((scores > threshold).sum(1).max())
    return scores.topk(min(max_count, MAX_CANDIDATES))
