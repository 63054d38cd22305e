"""Batched indexing, and the memory layout for pairwise box arithmetic."""

from torch import Tensor


def batched_gather(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows of `values` [B, N, D] at each image's `indices` [B, ...], as [B, ..., D]."""
    row_size = values.shape[-1]
    expanded_indices = indices.flatten(1)[..., None].expand(-1, -1, row_size)
    return values.gather(1, expanded_indices).view(*indices.shape, row_size)


def to_column_major(values: Tensor) -> Tensor:
    """Return `values` [..., D] with each of its D columns contiguous, for fast broadcasting."""
    return values.movedim(-1, 0).contiguous().movedim(0, -1)
