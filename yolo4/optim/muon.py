"""Muon (Jordan et al. 2024) for convolution weights.

torch.optim.Muon accepts only 2-D parameters, and orthogonalizes them one at a time.
"""

import math
from itertools import groupby

import torch
from torch import Tensor

from yolo4.optim.adamw import AdamW
from yolo4.optim.base import ParamGroup
from yolo4.optim.flat import allocate_flat_buffer

NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 4
# Filters orthogonalized together. The cost per weight grows linearly with this number.
MAX_BLOCK_ROWS = 32
ADAMW_UPDATE_RMS = 0.2


class Muon(AdamW):
    """Orthogonalized Nesterov momentum for groups with `use_muon`, and AdamW for the others."""

    def _init_state(self, group: ParamGroup) -> None:
        if not group.get("use_muon"):
            return super()._init_state(group)
        # Weights with equal block shapes are adjacent, so that they form one batch of matrices.
        weights = group["sorted_params"] = sorted(group["params"], key=get_block_shape)
        group["momentum_buffer"] = momentum = allocate_flat_buffer(weights)
        group["update_buffer"] = update = allocate_flat_buffer(weights)
        for weight, view in zip(weights, momentum.views, strict=True):
            self.state[weight] = {"momentum": view}
        sizes = {
            shape: sum(weight.numel() for weight in matching_weights)
            for shape, matching_weights in groupby(weights, get_block_shape)
        }
        segments = zip(update.flat.split(list(sizes.values())), sizes, strict=True)
        group["update_blocks"] = [segment.view(-1, *shape) for segment, shape in segments]

    def _step_group(self, group: ParamGroup) -> None:
        if not group.get("use_muon"):
            return super()._step_group(group)
        weights, is_finite = group["sorted_params"], 1 - self.found_inf
        momentum, (update, updates) = group["momentum_buffer"].flat, group["update_buffer"]
        self._decay_weights(group)
        torch._foreach_copy_(updates, [weight.grad for weight in weights])
        update.nan_to_num_(0, 0, 0)  # a skipped step multiplies it by 0
        momentum.lerp_(update, (1 - group["momentum"]) * is_finite)
        update.lerp_(momentum, group["momentum"])
        orthogonalize(group["update_blocks"])
        update.mul_(group["lr"] * is_finite)
        torch._foreach_sub_(weights, updates)


def get_block_shape(weight: Tensor) -> tuple[int, int]:
    """Return the filter count and the fan-in of each matrix into which `weight` is split."""
    return math.gcd(len(weight), MAX_BLOCK_ROWS), weight.numel() // len(weight)


def orthogonalize(batches: list[Tensor]) -> None:
    """Equalize the singular values of each [N, rows, columns] batch in place, at AdamW's RMS.

    A Newton-Schulz step multiplies X by a polynomial of X Xᵀ. All steps therefore run on the small
    Gram matrices, for all batches together, and X is read only twice.
    """
    for _, group in groupby(batches, lambda batch: batch.shape[1]):
        matrices = list(group)
        factors = _run_newton_schulz(torch.cat([x @ x.mT for x in matrices]))
        for x, factor in zip(matrices, factors.split([len(x) for x in matrices]), strict=True):
            torch.mul(factor @ x, ADAMW_UPDATE_RMS * math.sqrt(max(x.shape[1:])), out=x)


def _run_newton_schulz(gram: Tensor) -> Tensor:
    """Return F such that F X is nearly orthogonal, for `gram` = X Xᵀ."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-24)[:, None, None]
    gram, factor = gram / squared_norm, squared_norm.rsqrt()
    for step in range(NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        factor = polynomial @ factor if step else polynomial * factor
        if step + 1 < NEWTON_SCHULZ_STEPS:
            gram = polynomial @ gram @ polynomial
    return factor
