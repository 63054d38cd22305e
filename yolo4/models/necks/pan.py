"""The path aggregation network of YOLOv4, and SFAM, which extends it."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from yolo4.models.layers.attention import SqueezeExcite
from yolo4.models.necks.base import Neck, NeckSpec, upsample


class TopDownBlock(nn.Module):
    def __init__(self, spec: NeckSpec, coarse_channels: int, fine_channels: int, out_channels: int):
        super().__init__()
        self.reduce = spec.build_conv(coarse_channels, out_channels)
        self.lateral = spec.build_conv(fine_channels, out_channels)
        self.fuse = spec.build_conv_stack(2 * out_channels, out_channels)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        coarse = upsample(self.reduce(coarse))
        return self.fuse(torch.cat([self.lateral(fine), coarse], 1))


class BottomUpBlock(nn.Module):
    def __init__(self, spec: NeckSpec, fine_channels: int, coarse_channels: int):
        super().__init__()
        self.down = spec.build_conv(fine_channels, coarse_channels, 3, stride=2)
        self.fuse = spec.build_conv_stack(2 * coarse_channels, coarse_channels)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.fuse(torch.cat([self.down(fine), coarse], 1))


class PAN(Neck):
    """A path aggregation network (Liu et al. 2018) that fuses by concatenation, as in YOLOv4."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        channels = spec.channels
        self.top = spec.build_top_block()
        self.top_down = nn.ModuleList(
            TopDownBlock(spec, channels[level + 1], spec.in_channels[level], channels[level])
            for level in reversed(range(len(channels) - 1))
        )
        self.bottom_up = nn.ModuleList(
            BottomUpBlock(spec, fine_channels, coarse_channels)
            for fine_channels, coarse_channels in pairwise(channels)
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        outputs = _run_top_down_path(self.top, self.top_down, feature_maps)
        for level, block in enumerate(self.bottom_up):
            outputs[level + 1] = block(outputs[level], outputs[level + 1])
        return outputs


class SFAM(PAN):
    """Scale-wise feature aggregation (Zhao et al. 2019).

    A second pyramid follows PAN's. The two are concatenated at each level, and gated by channel.
    """

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        self.second_top = spec.build_conv_stack(spec.channels[-1], spec.channels[-1])
        self.second = nn.ModuleList(
            TopDownBlock(spec, coarse_channels, fine_channels, fine_channels)
            for coarse_channels, fine_channels in pairwise(reversed(spec.channels))
        )
        self.out_channels = [2 * channels for channels in spec.channels]
        self.gates = nn.ModuleList(map(SqueezeExcite, self.out_channels))

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        first_pyramid = super().forward(feature_maps)
        second_pyramid = _run_top_down_path(self.second_top, self.second, first_pyramid)
        return [
            gate(torch.cat([first, second], 1))
            for gate, first, second in zip(self.gates, first_pyramid, second_pyramid, strict=True)
        ]


def _run_top_down_path(
    top_block: nn.Module, blocks: nn.ModuleList, feature_maps: list[Tensor]
) -> list[Tensor]:
    outputs = [top_block(feature_maps[-1])]
    for block, fine in zip(blocks, reversed(feature_maps[:-1]), strict=True):
        outputs.insert(0, block(outputs[0], fine))
    return outputs
