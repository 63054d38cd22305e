"""One contiguous buffer behind many tensors, so that a single kernel or collective covers them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class FlatBuffer(NamedTuple):
    flat: Tensor
    views: list[Tensor]


def allocate_flat_buffer(tensors: Sequence[Tensor]) -> FlatBuffer:
    """Return zeros, with one view for each of `tensors`, in that tensor's shape and strides."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    segments = zip(flat.split(sizes), tensors, strict=True)
    return FlatBuffer(flat, [part.as_strided(like.shape, like.stride()) for part, like in segments])
