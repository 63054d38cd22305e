"""Necks with no bottom-up path."""

import torch
from torch import Tensor, nn

from yolo4.models.necks.base import Neck, NeckSpec, upsample


class NoFusionNeck(Neck):
    """Each level uses only its own feature map, as in SSD."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        self.top = spec.build_top_block()
        self.stacks = nn.ModuleList(
            spec.build_conv_stack(spec.in_channels[level], spec.channels[level])
            for level in range(len(spec.in_channels) - 1)
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        blocks = [*self.stacks, self.top]
        return [block(x) for block, x in zip(blocks, feature_maps, strict=True)]


class SkipConnectionNeck(Neck):
    """Each level is fused with the coarsest one directly, and not with those between."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        self.top = spec.build_top_block()
        self.stacks = nn.ModuleList(
            spec.build_conv_stack(spec.in_channels[level] + spec.channels[-1], spec.channels[level])
            for level in range(len(spec.in_channels) - 1)
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        top = self.top(feature_maps[-1])
        outputs = []
        for level, stack in enumerate(self.stacks):
            upsampled = upsample(top, len(self.stacks) - level)
            outputs.append(stack(torch.cat([upsampled, feature_maps[level]], 1)))
        return [*outputs, top]


class FPN(Neck):
    """A top-down feature pyramid network that fuses by concatenation, as in YOLOv4-tiny."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        self.top = spec.build_top_block()
        self.top_down = nn.ModuleList()
        for level in reversed(range(len(spec.in_channels) - 1)):
            channels = spec.channels[level]
            self.top_down.append(spec.build_conv_stack(self.out_channels[level + 1], channels))
            self.out_channels[level] = channels + spec.in_channels[level]

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        outputs = [self.top(feature_maps[-1])]
        for block, fine in zip(self.top_down, reversed(feature_maps[:-1]), strict=True):
            outputs.insert(0, torch.cat([upsample(block(outputs[0])), fine], 1))
        return outputs
