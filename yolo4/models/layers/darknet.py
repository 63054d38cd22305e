"""Darknet's layers that have no equivalent module in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Route(nn.Module):
    """Concatenates channel slice `group_index` of `group_count` from each input."""

    def __init__(self, group_count: int, group_index: int):
        super().__init__()
        self.group_count = group_count
        self.group_index = group_index

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.group_count > 1:
            inputs = tuple(x.chunk(self.group_count, 1)[self.group_index] for x in inputs)
        return torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]


class DarknetMaxPool(nn.Module):
    """Max pooling whose `padding` is the total of both sides. The larger half is at the end."""

    def __init__(self, kernel_size: int, stride: int, padding: int):
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        leading_padding = self.padding // 2
        trailing_padding = self.kernel_size - self.stride - leading_padding  # of the last window
        extra_padding = trailing_padding - leading_padding
        if extra_padding > 0:
            x = functional.pad(x, (0, extra_padding, 0, extra_padding), mode="replicate")
        return functional.max_pool2d(x, self.kernel_size, self.stride, leading_padding)


class Reorg(nn.Module):
    """Space to depth. Output channels are ordered by row, column, then input channel."""

    def __init__(self, stride: int):
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        stride, offsets = self.stride, range(self.stride)
        slices = [x[..., row::stride, column::stride] for row in offsets for column in offsets]
        return torch.cat(slices, 1)
