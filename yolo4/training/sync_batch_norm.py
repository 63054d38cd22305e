"""SyncBN: normalization by the batch statistics of all ranks, on GPUs or CPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from yolo4.distributed.context import DistributedContext
from yolo4.training.batch_norm import (
    BatchNormReplacement,
    compute_batch_moments,
    convert_batch_norm,
)


class CudaSyncBatchNorm(BatchNormReplacement, nn.SyncBatchNorm):
    """PyTorch's SyncBN, over the default process group.

    Its own converter would drop the activation inside timm's BN, and return layers that are not
    `BatchNorm2d`, whose statistics a skipped step would not roll back.
    """

    def normalize_batch(self, x: Tensor) -> Tensor:
        return nn.SyncBatchNorm.forward(self, x)


class CpuSyncBatchNorm(BatchNormReplacement):
    """The same computation for CPU tensors, which PyTorch's SyncBN rejects."""

    distributed: DistributedContext

    def normalize_batch(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            mean, variance = (moment.double() for moment in compute_batch_moments(x, self.weight))
            sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
            self.distributed.all_reduce_sum(sums.mul_(x.numel() // x.shape[1]))
            count, total, square_total = sums
            mean = total / count
            variance = (square_total / count - mean.square()).float()
            count, mean = count.float(), mean.float()
            self.update_running_stats(mean, variance * count / (count - 1))
        return _SyncBatchNormFunction.apply(x, self.weight, self.bias, mean, variance, count, self)


class _SyncBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        mean, variance, count, ctx.norm = rest
        ctx.save_for_backward(x, weight, mean, variance, count)
        return nn.functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, ctx.norm.eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient for constant statistics, minus the part that flows through them."""
        x, weight, mean, variance, count = ctx.saved_tensors
        norm = ctx.norm
        inverse_std = (variance + norm.eps).rsqrt()
        grad_input, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad_output, x, weight, mean, variance, mean, inverse_std, False, norm.eps, [True] * 3
        )
        sums = torch.stack([grad_weight, grad_bias])
        norm.distributed.all_reduce_sum(sums)
        slope, offset = sums * weight * inverse_std / count
        correction = nn.functional.batch_norm(
            x, mean, variance, slope, offset, False, 0.0, norm.eps
        )
        return grad_input - correction, grad_weight, grad_bias, None, None, None, None


def convert_to_sync_batch_norm(
    model: nn.Module, device: torch.device, distributed: DistributedContext
) -> None:
    """Replace every trainable BN of `model`, which is on `device`."""
    if device.type == "cuda":
        convert_batch_norm(model, CudaSyncBatchNorm)
        return
    for norm in convert_batch_norm(model, CpuSyncBatchNorm):
        norm.distributed = distributed
