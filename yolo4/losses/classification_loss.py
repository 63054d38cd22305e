"""Losses for objectness and classes."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

MIN_POSITIVE_COUNT = 4  # OHEM assumes at least this many, so that an empty image has negatives


def compute_bce_or_focal_loss(
    logits: Tensor, targets: Tensor, gamma: float, alpha: float
) -> Tensor:
    """Return the element-wise binary cross-entropy, or if `gamma` > 0 the focal loss.

    |target − p| equals 1 − pt (Lin et al. 2017) for a target of 0 or 1, and suits soft ones.
    """
    losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    if not gamma:
        return losses
    errors = (targets - logits.sigmoid()).abs().clamp(min=1e-12)
    return losses * errors.pow(gamma) * (alpha * targets + (1 - alpha) * (1 - targets))


@torch.no_grad()
def mine_hard_negatives(
    logits: Tensor, negative_mask: Tensor, positive_mask: Tensor, ratio: float
) -> Tensor:
    """Return the mask of each image's highest-scoring negatives, `ratio` for each positive.

    This is online hard example mining (OHEM) as in SSD. All tensors are [B, N].
    """
    order = logits.masked_fill(~negative_mask, -torch.inf).argsort(descending=True)
    max_counts = ratio * positive_mask.sum(1, keepdim=True).clamp(min=MIN_POSITIVE_COUNT)
    is_selected_rank = torch.arange(order.shape[1], device=order.device) < max_counts
    return negative_mask & torch.zeros_like(negative_mask).scatter(1, order, is_selected_rank)
