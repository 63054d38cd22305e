"""The interface of necks, and the parts that the built-in ones share."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from yolo4.config.components import get_component
from yolo4.models.layers.context import CONTEXT_BLOCKS, ContextBlock
from yolo4.models.layers.conv import build_conv_block, scale_channels


class NeckSpec(NamedTuple):
    """The arguments of a neck, with factories for layers that follow them."""

    in_channels: list[int]  # of each feature map, finest first
    width: float  # multiplies `in_channels`
    conv_count: int  # in each fusion
    context: str  # a key of CONTEXT_BLOCKS, an import path, or "none"
    activation: str
    use_depthwise: bool = False

    @property
    def channels(self) -> list[int]:
        """The neck's own width at each level."""
        return [scale_channels(channels, self.width) for channels in self.in_channels]

    def build_conv(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
    ) -> nn.Module:
        return build_conv_block(
            in_channels, out_channels, kernel_size, self.activation, stride, self.use_depthwise
        )

    def build_conv_stack(self, in_channels: int, out_channels: int) -> nn.Sequential:
        """Return `conv_count` convolutions, alternately 1×1 and 3×3.

        A 3×3 convolution between two 1×1 has twice their channels.
        """
        stack = nn.Sequential()
        for index in range(self.conv_count):
            kernel_size = 3 if index % 2 else 1
            is_expanded = kernel_size == 3 and index < self.conv_count - 1
            channels = 2 * out_channels if is_expanded else out_channels
            stack.append(self.build_conv(in_channels, channels, kernel_size))
            in_channels = channels
        return stack

    def build_top_block(self) -> nn.Sequential:
        """Return the stack for the coarsest feature map, with the context block in its middle."""
        in_channels, channels = self.in_channels[-1], self.channels[-1]
        if self.context == "none":
            return self.build_conv_stack(in_channels, channels)
        half_spec = self._replace(conv_count=self.conv_count // 2 + 1)
        first_stack = half_spec.build_conv_stack(in_channels, channels)
        context_type = get_component(self.context, CONTEXT_BLOCKS, ContextBlock)
        context_block = context_type(channels, self.activation)
        last_stack = half_spec.build_conv_stack(context_block.out_channels, channels)
        return nn.Sequential(first_stack, context_block, last_stack)


class Neck(nn.Module):
    """Maps a list of feature maps to a list of fused ones, with the same strides.

    Attributes:
        out_channels: Of each output. A subclass sets it if it differs from `spec.channels`.
        head_channels: Of the head's hidden layer at each level.
    """

    def __init__(self, spec: NeckSpec):
        super().__init__()
        self.out_channels = spec.channels
        self.head_channels = [2 * channels for channels in spec.channels]


def upsample(x: Tensor, level_count: int = 1) -> Tensor:
    """Return `x` at 2 ** `level_count` times its resolution."""
    return functional.interpolate(x, scale_factor=2.0**level_count, mode="nearest")
