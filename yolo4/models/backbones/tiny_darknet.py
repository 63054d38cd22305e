"""The backbone of YOLOv4-tiny."""

import torch
from torch import Tensor, nn

from yolo4.models.backbones.base import Backbone, BackboneSpec


class TinyBlock(nn.Module):
    def __init__(self, spec: BackboneSpec, in_channels: int, channels: int):
        super().__init__()
        self.entry = spec.build_conv(in_channels, channels, 3)
        self.first = spec.build_conv(channels // 2, channels // 2, 3)
        self.second = spec.build_conv(channels // 2, channels // 2, 3)
        self.merge = spec.build_conv(channels, channels, 1)
        self.pool = nn.MaxPool2d(2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, [B, 2 × channels, H / 2, W / 2], and [B, channels, H, W] features."""
        x = self.entry(x)
        first = self.first(x.chunk(2, 1)[1])
        merged = self.merge(torch.cat([self.second(first), first], 1))
        return self.pool(torch.cat([x, merged], 1)), merged


class TinyDarknet(Backbone):
    strides = (16, 32)

    def __init__(self, spec: BackboneSpec):
        super().__init__()
        stem_channels, *block_channels, last_channels = spec.scale_channels(32, 64, 128, 256, 512)
        in_channels = block_channels[0]
        self.stem = nn.Sequential(
            spec.build_conv(3, stem_channels, 3, stride=2),
            spec.build_conv(stem_channels, in_channels, 3, stride=2),
        )
        self.stages = nn.ModuleList()
        for channels in block_channels:
            self.stages.append(TinyBlock(spec, in_channels, channels))
            in_channels = 2 * channels
        self.last = spec.build_conv(in_channels, last_channels, 3)
        self.out_channels = [block_channels[-1], last_channels]

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images)
        for stage in self.stages:
            x, unpooled_features = stage(x)
        return [unpooled_features, self.last(x)]
