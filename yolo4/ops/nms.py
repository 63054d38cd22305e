"""Non-maximum suppression for a batch of images."""

import torch
from torch import Tensor

from yolo4.ops.indexing import batched_gather, to_column_major
from yolo4.ops.iou import diou, iou

# Boxes processed per iteration. On a CPU the IoU matrices must fit in the cache, and on a GPU the
# cost is in the kernel launches.
CPU_CHUNK_SIZE = 128
GPU_CHUNK_SIZE = 1024


def nms(
    boxes: Tensor,
    labels: Tensor,
    valid_mask: Tensor,
    iou_threshold: float,
    kind: str = "greedy",
    max_detections: int = 300,
) -> Tensor:
    """Run class-aware NMS, with exactly the result of the sequential greedy algorithm.

    Each chunk is tested against the boxes kept so far, then against itself by Cluster-NMS (Zheng
    et al. 2020). Time and memory therefore grow with N × `max_detections`, not N².

    Args:
        boxes: [B, N, 4] xyxy, sorted by decreasing score within each image.
        labels: [B, N] class indices. Only boxes of the same class suppress each other.
        valid_mask: [B, N], False for padding.
        iou_threshold: A box is suppressed if its overlap with a kept box exceeds this.
        kind: The overlap measure: "greedy" for IoU, or "diou".
        max_detections: The maximum number of boxes kept per image.

    Returns:
        The [B, N] boolean mask of the kept boxes.
    """
    compute_overlap = {"greedy": iou, "diou": diou}[kind]
    chunk_size = GPU_CHUNK_SIZE if boxes.is_cuda else CPU_CHUNK_SIZE

    def compute_suppression_matrix(sources: Tensor, targets: Tensor) -> Tensor:
        """Map [B, I, 5] and [B, J, 5] labeled boxes to [B, I, J]: 1 where i would suppress j."""
        sources, targets = sources[:, :, None], targets[:, None]
        is_overlapping = compute_overlap(sources[..., :4], targets[..., :4]).gt_(iou_threshold)
        is_same_class = (sources[..., 4] - targets[..., 4]).eq_(0)
        return is_overlapping.mul_(is_same_class)

    labeled_boxes = to_column_major(append_labels(boxes, labels))
    keep_mask = torch.zeros_like(valid_mask)
    kept_boxes = labeled_boxes[:, :0]
    kept_valid_mask = valid_mask[:, :0]  # `kept_boxes` is padded to the longest in the batch
    for start in range(0, valid_mask.shape[1], chunk_size):
        end = start + chunk_size
        chunk = labeled_boxes[:, start:end]
        suppression = compute_suppression_matrix(kept_boxes, chunk)
        candidate_mask = valid_mask[:, start:end] & _is_unsuppressed(kept_valid_mask, suppression)
        suppression = compute_suppression_matrix(chunk, chunk).triu_(1)
        keep_mask[:, start:end] = _run_cluster_nms(candidate_mask, suppression)

        kept_counts = keep_mask.sum(1)
        is_finished = (kept_counts >= max_detections) | ~valid_mask[:, end:].any(1)
        if is_finished.all():
            break
        sorted_mask, order = keep_mask[:, :end].sort(dim=1, descending=True, stable=True)
        max_kept_count = min(int(kept_counts.max()), max_detections)
        kept_boxes = to_column_major(batched_gather(labeled_boxes, order[:, :max_kept_count]))
        kept_valid_mask = sorted_mask[:, :max_kept_count]
    return keep_mask & (keep_mask.cumsum(1) <= max_detections)


def append_labels(boxes: Tensor, labels: Tensor) -> Tensor:
    """Return `boxes` [B, N, 4] with `labels` [B, N] as a fifth column, to gather both at once."""
    return torch.cat([boxes, labels[..., None].to(boxes.dtype)], -1)


def _run_cluster_nms(candidate_mask: Tensor, suppression: Tensor) -> Tensor:
    """Return the fixed point of the [B, N] keep mask. `suppression` is upper triangular."""
    keep_mask = candidate_mask
    while True:
        next_keep_mask = candidate_mask & _is_unsuppressed(keep_mask, suppression)
        if torch.equal(next_keep_mask, keep_mask):
            return keep_mask
        keep_mask = next_keep_mask


def _is_unsuppressed(source_mask: Tensor, suppression: Tensor) -> Tensor:
    """Return [B, J]: whether no box in `source_mask` [B, I] suppresses box j in [B, I, J]."""
    return (source_mask[:, None].to(suppression.dtype) @ suppression)[:, 0] == 0
