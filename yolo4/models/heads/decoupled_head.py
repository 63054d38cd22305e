"""The decoupled head of YOLOX (Ge et al. 2021), with separate branches for classes and boxes."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from yolo4.models.heads.base import OBJECTNESS_PRIOR, DetectionHead, HeadSpec
from yolo4.models.layers.attention import build_attention
from yolo4.models.layers.conv import build_conv_block
from yolo4.structures.head_outputs import HeadOutputs

BRANCH_DEPTH = 2


class DecoupledHeadLevel(nn.Module):
    def __init__(self, spec: HeadSpec, in_channels: int, priors_per_cell: int):
        super().__init__()
        channels = spec.hidden_channels[0] or spec.in_channels[0]  # the same at every level

        def build_branch() -> nn.Sequential:
            blocks = [
                build_conv_block(channels, channels, 3, spec.activation, 1, spec.use_depthwise)
                for _ in range(BRANCH_DEPTH)
            ]
            return nn.Sequential(*blocks)

        def build_output_layer(channels_per_prior: int, bias: float) -> nn.Conv2d:
            layer = nn.Conv2d(channels, priors_per_cell * channels_per_prior, 1)
            nn.init.constant_(layer.get_parameter("bias"), bias)
            return layer

        self.attention = build_attention(spec.attention, in_channels)
        self.stem = build_conv_block(in_channels, channels, 1, spec.activation)
        self.box_branch = build_branch()
        self.class_branch = build_branch()
        self.outputs = nn.ModuleDict(  # by field of HeadOutputs
            {
                "box_logits": build_output_layer(4, 0),
                "objectness_logits": build_output_layer(1, math.log(OBJECTNESS_PRIOR)),
                "class_logits": build_output_layer(spec.class_count, -math.log(spec.class_count)),
            }
        )
        if spec.uncertainty != "none":
            self.outputs["uncertainty_logits"] = build_output_layer(4, 0)
        self.priors_per_cell = priors_per_cell

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the fields of HeadOutputs, each as [B, H × W × priors per cell, channels]."""
        x = self.stem(self.attention(x))
        box_features, class_features = self.box_branch(x), self.class_branch(x)
        outputs = []
        for field, layer in self.outputs.items():
            logits = layer(class_features if field == "class_logits" else box_features)
            channels = logits.shape[1] // self.priors_per_cell
            outputs.append(logits.permute(0, 2, 3, 1).reshape(x.shape[0], -1, channels))
        return outputs


class DecoupledHead(DetectionHead):
    uses_anchors = True

    def __init__(self, spec: HeadSpec):
        super().__init__(spec)
        self.priors_per_cell = len(self.prior_sizes[0])
        self.levels = nn.ModuleList(
            DecoupledHeadLevel(spec, in_channels, self.priors_per_cell)
            for in_channels in spec.in_channels
        )

    def forward(self, feature_maps: list[Tensor]) -> HeadOutputs:
        level_outputs = [level(x) for level, x in zip(self.levels, feature_maps, strict=True)]
        boxes, objectness, *others = (
            torch.cat(field, 1) for field in zip(*level_outputs, strict=True)
        )
        return HeadOutputs(boxes, objectness.squeeze(-1), *others)

    def get_output_layers(self) -> list[nn.Conv2d]:
        return [layer for level in self.levels for layer in level.outputs.values()]  # type: ignore

    def copy_output_channels(
        self,
        layer: nn.Conv2d,
        target: Tensor,
        source: Tensor,
        source_head: DetectionHead,
        class_mapping: Mapping[int, int],
    ) -> bool:
        """Copy all channels but those of classes that are not in `class_mapping`."""
        if not isinstance(source_head, DecoupledHead):
            return False
        source = source.unflatten(0, (source_head.priors_per_cell, -1))
        target = target.unflatten(0, (self.priors_per_cell, -1))
        if source[:, 0].shape != target[:, 0].shape:  # other anchor counts or input channels
            return False
        if layer not in [level.get_submodule("outputs.class_logits") for level in self.levels]:
            target.copy_(source)
            return True
        is_weight = target.ndim > 2
        if is_weight:  # random weights on pretrained features would produce large logits
            target.zero_()
        for target_index, source_index in class_mapping.items():
            target[:, target_index] = source[:, source_index]
        return True
