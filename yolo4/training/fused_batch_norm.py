"""Batch normalization fused with its activation by Triton kernels, for training on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv

from yolo4.kernels import batch_norm_kernels
from yolo4.models.layers.conv import ConvNormAct
from yolo4.training.batch_norm import BatchNormReplacement

FUSED_ACTIVATIONS = ("mish", "silu", "leaky")
BLOCK_ROWS, BLOCK_CHANNELS, WARP_COUNT = 64, 32, 4  # of one program
MAX_PROGRAM_COUNT = 2048  # enough to fill the largest GPUs


class FusedBatchNormAct(BatchNormReplacement):
    def __init__(self, source: nn.BatchNorm2d, activation_name: str):
        super().__init__(source)
        self.activation_name = activation_name

    def normalize_batch(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return _FusedBatchNormActFunction.apply(x, self.weight, self.bias, self)


class _FusedBatchNormActFunction(torch.autograd.Function):
    """Saves only its input for the backward pass, where PyTorch saves two feature maps."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: FusedBatchNormAct
    ) -> Tensor:
        sums, output = weight.new_zeros(2, len(weight)), torch.empty_like(x)
        running_stats = (norm.running_mean, norm.running_var)
        _launch_kernel(batch_norm_kernels.moments_kernel, x, sums)
        arguments = (x, sums, weight, bias, *running_stats, output, norm.momentum, norm.eps)
        _launch_kernel(
            batch_norm_kernels.forward_kernel, *arguments, ACTIVATION=norm.activation_name
        )
        ctx.save_for_backward(x, sums, weight, bias)
        ctx.norm = norm
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, sums, weight, bias = ctx.saved_tensors
        # This is a view, unless the gradient's layout differs from the input's.
        grad_rows = grad_output.permute(0, 2, 3, 1).flatten(0, 2)
        grad_rows = grad_rows if grad_rows.stride(1) == 1 else grad_rows.contiguous()
        gradient_sums, grad_input, norm = torch.zeros_like(sums), torch.empty_like(x), ctx.norm
        inputs = (x, sums, weight, bias, grad_rows, grad_rows.stride(0))
        arguments = (*inputs, gradient_sums, grad_input, norm.eps)
        for is_reduction in (True, False):
            _launch_kernel(
                batch_norm_kernels.backward_kernel,
                *arguments,
                IS_REDUCTION=is_reduction,
                ACTIVATION=norm.activation_name,
            )
        return grad_input, gradient_sums[1], gradient_sums[0], None


def _launch_kernel(kernel: Any, x: Tensor, *arguments: Any, **constants: Any) -> None:
    channel_count = x.shape[1]
    row_count, column_block_count = x.numel() // channel_count, cdiv(channel_count, BLOCK_CHANNELS)
    grid = (
        column_block_count,
        min(cdiv(row_count, 2 * BLOCK_ROWS), cdiv(MAX_PROGRAM_COUNT, column_block_count)),
    )
    with torch.cuda.device(x.get_device()):
        kernel[grid](
            x,
            *arguments,
            row_count,
            channel_count,
            **constants,
            BLOCK_ROWS=BLOCK_ROWS,
            BLOCK_CHANNELS=BLOCK_CHANNELS,
            num_warps=WARP_COUNT,
        )


def convert_to_fused_batch_norm(model: nn.Module) -> None:
    """Replace each trainable BN and its activation. `model` then supports only training."""
    for module in model.modules():
        if isinstance(module, ConvNormAct) and type(module.norm) is nn.BatchNorm2d:
            if not module.norm.training:
                continue
            is_fusable = module.activation_name in FUSED_ACTIVATIONS
            module.norm = FusedBatchNormAct(
                module.norm, module.activation_name if is_fusable else "linear"
            )
            module.activation = nn.Identity() if is_fusable else module.activation
