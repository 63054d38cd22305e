"""Adaptive spatial feature fusion (Liu et al. 2019)."""

import torch
from torch import Tensor, nn

from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.necks.base import NeckSpec
from yolo4.models.necks.pan import PAN

WEIGHT_CHANNELS = 16  # for each level, in the branch that predicts the fusion weights


class ASFFBlock(nn.Module):
    """Resizes every feature map to `level`, and mixes them by a softmax at each position."""

    def __init__(self, spec: NeckSpec, level: int):
        super().__init__()
        channels, level_count = spec.channels[level], len(spec.channels)
        self.resize = nn.ModuleList(
            _build_resampler(spec, source_level, level) for source_level in range(level_count)
        )
        self.narrow = nn.ModuleList(
            spec.build_conv(channels, WEIGHT_CHANNELS) for _ in range(level_count)
        )
        self.weigh = ConvNormAct(
            level_count * WEIGHT_CHANNELS, level_count, 1, "linear", use_norm=False
        )
        self.merge = spec.build_conv(channels, channels, 3)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        resized_maps = [resize(x) for resize, x in zip(self.resize, feature_maps, strict=True)]
        reduced_maps = [conv(x) for conv, x in zip(self.narrow, resized_maps, strict=True)]
        weights = self.weigh(torch.cat(reduced_maps, 1)).softmax(1)  # [B, levels, H, W]
        total = resized_maps[0] * weights[:, :1]
        for level in range(1, len(resized_maps)):
            total = total + resized_maps[level] * weights[:, level : level + 1]
        return self.merge(total)


class ASFF(PAN):
    """PAN, followed by an ASFFBlock for each level."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        self.fusions = nn.ModuleList(ASFFBlock(spec, level) for level in range(len(spec.channels)))

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        pyramid = super().forward(feature_maps)
        return [fusion(pyramid) for fusion in self.fusions]


def _build_resampler(spec: NeckSpec, source_level: int, target_level: int) -> nn.Module:
    if source_level == target_level:
        return nn.Identity()
    in_channels, out_channels = spec.channels[source_level], spec.channels[target_level]
    if source_level > target_level:
        return nn.Sequential(
            spec.build_conv(in_channels, out_channels),
            nn.Upsample(scale_factor=2.0 ** (source_level - target_level)),
        )
    pools = [nn.MaxPool2d(2) for _ in range(target_level - source_level - 1)]
    return nn.Sequential(*pools, spec.build_conv(in_channels, out_channels, 3, stride=2))
