"""The interface of backbones, and the parts that the built-in ones share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from yolo4.models.layers.conv import build_conv_block, scale_channels
from yolo4.models.layers.residual import ResidualStack


class BackboneSpec(NamedTuple):
    """The arguments of a backbone, with factories for layers that follow them."""

    width: float  # multiplies channel counts
    depth: float  # multiplies the number of residual blocks
    activation: str
    use_csp: bool  # half of a stage's channels bypass its residual blocks
    use_miwrc: bool  # see ResidualStack
    use_depthwise: bool = False

    def scale_channels(self, *channel_counts: int) -> list[int]:
        return [scale_channels(channels, self.width) for channels in channel_counts]

    def scale_depth(self, block_count: int) -> int:
        return max(1, round(block_count * self.depth))

    def build_conv(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
    ) -> nn.Module:
        return build_conv_block(
            in_channels, out_channels, kernel_size, self.activation, stride, self.use_depthwise
        )

    def build_residual_stack(
        self,
        block_count: int,
        build_branch: Callable[[int], nn.Module],
        sum_activation: str = "linear",
    ) -> ResidualStack:
        """Return `block_count` × `depth` blocks. `build_branch` takes a block's index."""
        indices = range(self.scale_depth(block_count))
        return ResidualStack(map(build_branch, indices), self.use_miwrc, sum_activation)


class Backbone(nn.Module):
    """Maps [B, 3, H, W] RGB images in 0..1 to a list of feature maps, finest first.

    Attributes:
        strides: Of each feature map. Each is twice the previous one, up to 32.
        out_channels: Of each feature map.
    """

    strides: tuple[int, ...] = (8, 16, 32)
    out_channels: list[int]

    def get_backbone_modules(self) -> list[nn.Module]:
        """Return the modules to which `train.freeze=backbone` and `train.backbone_lr` apply."""
        return [self]


class StagedBackbone(Backbone):
    """A stem, then stages that each halve the resolution. The last stages are the outputs."""

    stem: nn.Module
    stages: nn.ModuleList

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [self.stem(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[-len(self.strides) :]
