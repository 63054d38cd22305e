"""A backbone with four levels, a neck, and an anchor-free head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from yolo4.models import (
    Backbone,
    BackboneSpec,
    DetectionHead,
    HeadOutputs,
    HeadSpec,
    Neck,
    NeckSpec,
    build_attention,
)


class PlainBackbone(Backbone):
    strides = (4, 8, 16, 32)

    def __init__(self, spec: BackboneSpec):
        super().__init__()
        self.out_channels = spec.scale_channels(32, 64, 96, 128)
        self.stages = nn.ModuleList([spec.build_conv(3, self.out_channels[0], 4, stride=4)])
        for level in range(3):
            in_channels, out_channels = self.out_channels[level], self.out_channels[level + 1]
            self.stages.append(spec.build_conv(in_channels, out_channels, 3, stride=2))

    def forward(self, images: Tensor) -> list[Tensor]:
        x, feature_maps = images, []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps


class AdditiveFPN(Neck):
    """A top-down pyramid that fuses by addition."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        channels = spec.channels[-1]
        self.out_channels = [channels] * len(spec.in_channels)
        self.top = spec.build_top_block()
        self.lateral = nn.ModuleList(
            spec.build_conv(in_channels, channels) for in_channels in spec.in_channels[:-1]
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        outputs = [self.top(feature_maps[-1])]
        for level in reversed(range(len(self.lateral))):
            upsampled = interpolate(outputs[0], scale_factor=2.0)
            outputs.insert(0, self.lateral[level](feature_maps[level]) + upsampled)
        return outputs


class AnchorFreeHead(DetectionHead):
    """One prediction for each cell, with separate layers for the box and the scores."""

    def __init__(self, spec: HeadSpec):
        super().__init__(spec)
        self.attention = nn.ModuleList()
        self.box_layers = nn.ModuleList()
        self.score_layers = nn.ModuleList()
        for channels in spec.in_channels:
            score_layer = nn.Conv2d(channels, 1 + spec.class_count, 3, padding=1)
            nn.init.constant_(score_layer.bias, -4.0)  # nearly every cell is background
            self.attention.append(build_attention(spec.attention, channels))
            self.box_layers.append(nn.Conv2d(channels, 4, 3, padding=1))
            self.score_layers.append(score_layer)

    def forward(self, feature_maps: list[Tensor]) -> HeadOutputs:
        boxes, scores = [], []
        for level, x in enumerate(feature_maps):
            x = self.attention[level](x)
            boxes.append(self.box_layers[level](x).flatten(2).mT)  # [B, H × W, 4]
            scores.append(self.score_layers[level](x).flatten(2).mT)
        score_logits = torch.cat(scores, 1)
        return HeadOutputs(torch.cat(boxes, 1), score_logits[..., 0], score_logits[..., 1:])

    def get_output_layers(self) -> list[nn.Conv2d]:
        return [*self.box_layers, *self.score_layers]
