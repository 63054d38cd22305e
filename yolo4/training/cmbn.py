"""Cross mini-batch normalization (CmBN): statistics over the step's mini-batches so far."""

from typing import Any

import torch
from torch import Tensor, nn

from yolo4.training.batch_norm import (
    BatchNormReplacement,
    compute_batch_moments,
    convert_batch_norm,
)


class CmBN(BatchNormReplacement):
    accumulator: Tensor  # [3, channels]: mini-batch count, mean and variance

    def __init__(self, source: nn.BatchNorm2d):
        super().__init__(source)
        self.register_buffer(
            "accumulator", source.weight.new_zeros(3, self.num_features), persistent=False
        )

    def normalize_batch(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            count, mean, variance = self.accumulator
            batch_mean, batch_variance = compute_batch_moments(x, self.weight)
            batch_weight, shift = 1 / (count + 1), batch_mean - mean
            variance = (
                variance.lerp(batch_variance, batch_weight)
                + batch_weight * (1 - batch_weight) * shift.square()
            )
            mean = mean + batch_weight * shift
            self.accumulator.copy_(torch.stack([count + 1, mean, variance]))
            self.update_running_stats(mean, variance)
        return _CmBNFunction.apply(x, self.weight, self.bias, mean, variance, self.eps)


class _CmBNFunction(torch.autograd.Function):
    """As in Darknet, the backward pass is that of ordinary BN, with the accumulated statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        ctx.eps = eps
        return nn.functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        gradients = torch.ops.aten.native_batch_norm_backward(
            grad_output, x, weight, None, None, mean, inverse_std, True, ctx.eps, [True] * 3
        )
        return *gradients, None, None, None


def convert_to_cmbn(model: nn.Module) -> None:
    convert_batch_norm(model, CmBN)


def list_cmbn_accumulators(model: nn.Module) -> list[Tensor]:
    """Return the tensors to zero before each step."""
    return [module.accumulator for module in model.modules() if isinstance(module, CmBN)]
