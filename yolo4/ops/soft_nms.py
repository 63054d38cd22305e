"""Soft-NMS and box voting: post-processing that changes scores and coordinates."""

import torch
from torch import Tensor

from yolo4.config.schema import NmsConfig
from yolo4.ops.indexing import batched_gather, to_column_major
from yolo4.ops.iou import diou, iou
from yolo4.ops.nms import CPU_CHUNK_SIZE, GPU_CHUNK_SIZE, append_labels

TOP_K_PER_ITERATION = 128  # highest-scoring remaining boxes that one iteration considers
DIOU_DISTANCE_EXPONENT = 0.6


def soft_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, min_score: float, config: NmsConfig
) -> Tensor:
    """Run class-aware Soft-NMS (Bodla et al. 2017).

    The sequential algorithm selects one box at a time. Scores only decay, so a box that no
    higher-scoring box would decay already has its final score. Each iteration selects all of those.

    Args:
        boxes: [B, N, 4] xyxy.
        scores: [B, N], 0 for padding.
        labels: [B, N] class indices.
        min_score: A box is dropped once its score is not above this.
        config: Its `kind`, `iou`, `sigma` and `max_detections` are used.

    Returns:
        The final [B, N] scores, 0 for dropped boxes. The caller keeps the highest `max_detections`.
    """
    remaining_scores = scores * (scores > min_score)
    final_scores = torch.zeros_like(scores)
    labeled_boxes = append_labels(boxes, labels)
    column_major_boxes = to_column_major(labeled_boxes)
    while remaining_scores.any():
        top_scores, top_indices = remaining_scores.topk(min(TOP_K_PER_ITERATION, scores.shape[1]))
        final_counts = (final_scores >= top_scores[:, :1]).sum(1)
        is_finished = (top_scores[:, 0] == 0) | (final_counts >= config.max_detections)
        if is_finished.all():
            break
        top_boxes = batched_gather(labeled_boxes, top_indices)
        would_decay = (_compute_decay_factors(top_boxes, top_boxes, config) < 1).triu_(1).any(1)
        is_final = (top_scores > 0) & ~would_decay

        # Compact the selected boxes, padded to the largest count in the batch.
        sorted_mask, order = is_final.sort(dim=1, descending=True, stable=True)
        max_selected_count = int(sorted_mask.sum(1).max())
        selected_mask = sorted_mask[:, :max_selected_count]
        selected_indices = top_indices.gather(1, order[:, :max_selected_count])
        selection = torch.zeros_like(scores)
        selection.scatter_(1, selected_indices, selected_mask.to(scores.dtype))
        selected_scores = selection * remaining_scores

        selected_boxes = batched_gather(labeled_boxes, selected_indices)
        decay_factors = _compute_decay_factors(selected_boxes, column_major_boxes, config)
        decay_factors.masked_fill_(~selected_mask[..., None], 1)
        final_scores = final_scores + selected_scores
        remaining_scores = (remaining_scores - selected_scores) * decay_factors.prod(1)
        remaining_scores *= remaining_scores > min_score
    return final_scores


def _compute_decay_factors(sources: Tensor, targets: Tensor, config: NmsConfig) -> Tensor:
    """Map [B, I, 5] and [B, J, 5] labeled boxes to [B, I, J]: i's factor on j's score."""
    sources, targets = sources[:, :, None], targets[:, None]
    ious = iou(sources[..., :4], targets[..., :4])
    same_class_ious = ious * (sources[..., 4] == targets[..., 4])
    if config.kind == "soft_linear":
        return 1 - same_class_ious * (same_class_ious > config.iou)
    factors = (same_class_ious.square() / -config.sigma).exp()
    if config.kind == "soft_diou":  # distant centers reduce the decay (Zheng et al. 2021)
        center_penalty = (ious - diou(sources[..., :4], targets[..., :4])).clamp(min=1e-12)
        return (factors + (DIOU_DISTANCE_EXPONENT * center_penalty.log()).exp()).clamp(max=1)
    return factors


def apply_box_voting(
    kept_boxes: Tensor,
    kept_labels: Tensor,
    boxes: Tensor,
    labels: Tensor,
    vote_weights: Tensor,
    sigma: float,
) -> Tensor:
    """Replace each kept box by the weighted mean of its overlapping neighbors (He et al. 2019).

    Args:
        kept_boxes: [B, K, 4] xyxy, the boxes that NMS kept.
        kept_labels: [B, K] class indices.
        boxes: [B, N, 4] xyxy, the voters.
        labels: [B, N] class indices. A box votes only within its class.
        vote_weights: [B, N, 4], the weight of each coordinate of `boxes`.
        sigma: Each weight is multiplied by exp(−(1 − IoU)² / `sigma`).

    Returns:
        [B, K, 4] boxes. A box without votes is unchanged.
    """
    weighted_sum = torch.zeros_like(kept_boxes)
    weight_sum = torch.zeros_like(kept_boxes)
    chunk_size = CPU_CHUNK_SIZE if boxes.is_cpu else GPU_CHUNK_SIZE
    chunks = (tensor.split(chunk_size, 1) for tensor in (boxes, labels, vote_weights))
    for voter_boxes, voter_labels, voter_weights in zip(*chunks, strict=True):
        ious = iou(kept_boxes[:, :, None], to_column_major(voter_boxes)[:, None])
        ious *= kept_labels[:, :, None] == voter_labels[:, None]
        proximity = (1 - ious).square_().div_(-sigma).exp_()
        proximity *= ious.sign_()  # disjoint boxes and other classes have no vote
        weighted_sum = weighted_sum + proximity @ (voter_weights * voter_boxes)
        weight_sum = weight_sum + proximity @ voter_weights
    return torch.where(weight_sum > 0, weighted_sum / weight_sum, kept_boxes)
