"""YOLO's head, in which one convolution gives all outputs of a level.

For each anchor, its output channels are: x, y, width, height, objectness, four uncertainties if it
has them, then the classes.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from yolo4.models.heads.base import OBJECTNESS_PRIOR, DetectionHead, HeadSpec
from yolo4.models.layers.attention import build_attention
from yolo4.models.layers.conv import build_conv_block
from yolo4.structures.head_outputs import HeadOutputs

BOX_CHANNELS = 4
UNCERTAINTY_OFFSET = BOX_CHANNELS + 1


class CoupledHeadLevel(nn.Module):
    def __init__(self, spec: HeadSpec, level: int, initial_bias: Tensor):
        super().__init__()
        in_channels, hidden_channels = spec.in_channels[level], spec.hidden_channels[level]
        self.attention = build_attention(spec.attention, in_channels)
        self.hidden: nn.Module = nn.Identity()
        if hidden_channels:
            self.hidden = build_conv_block(
                in_channels, hidden_channels, 3, spec.activation, 1, spec.use_depthwise
            )
        self.predict = nn.Conv2d(hidden_channels or in_channels, len(initial_bias), 1)
        self.predict.bias = nn.Parameter(initial_bias.clone())

    def forward(self, x: Tensor) -> Tensor:
        """Return [B, anchors × channels of an anchor, H, W] logits."""
        return self.predict(self.hidden(self.attention(x)))


class CoupledHead(DetectionHead):
    uses_anchors = True

    def __init__(self, spec: HeadSpec):
        super().__init__(spec)
        self.uncertainty_channels = 0 if spec.uncertainty == "none" else BOX_CHANNELS
        self.class_offset = UNCERTAINTY_OFFSET + self.uncertainty_channels
        self.channels_per_anchor = self.class_offset + spec.class_count
        bias = torch.zeros(len(self.prior_sizes[0]), self.channels_per_anchor)
        bias[:, BOX_CHANNELS] = math.log(OBJECTNESS_PRIOR)
        bias[:, self.class_offset :] = -math.log(spec.class_count)
        self.levels = nn.ModuleList(
            CoupledHeadLevel(spec, level, bias.flatten()) for level in range(len(spec.strides))
        )

    def forward_raw(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return each level's logits as a feature map, as Darknet's [yolo] layers take them."""
        return [level(x) for level, x in zip(self.levels, feature_maps, strict=True)]

    def forward(self, feature_maps: list[Tensor]) -> HeadOutputs:
        level_logits = [
            x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.channels_per_anchor)
            for x in self.forward_raw(feature_maps)
        ]
        return self.split_logits(torch.cat(level_logits, 1))

    def split_logits(self, logits: Tensor) -> HeadOutputs:
        """Return views of [B, N, channels of an anchor] `logits`."""
        if not self.uncertainty_channels:
            boxes, objectness, classes = logits.split([BOX_CHANNELS, 1, self.spec.class_count], -1)
            return HeadOutputs(boxes, objectness.squeeze(-1), classes)
        sizes = [BOX_CHANNELS, 1, self.uncertainty_channels, self.spec.class_count]
        boxes, objectness, uncertainty, classes = logits.split(sizes, -1)
        return HeadOutputs(boxes, objectness.squeeze(-1), classes, uncertainty)

    def get_output_layers(self) -> list[nn.Conv2d]:
        return [level.predict for level in self.levels]  # type: ignore[misc]

    def copy_output_channels(
        self,
        layer: nn.Conv2d,
        target: Tensor,
        source: Tensor,
        source_head: DetectionHead,
        class_mapping: Mapping[int, int],
    ) -> bool:
        """Copy the box and objectness channels, and those of the classes in `class_mapping`."""
        if not isinstance(source_head, CoupledHead):
            return False
        source = source.unflatten(0, (-1, source_head.channels_per_anchor))
        target = target.unflatten(0, (-1, self.channels_per_anchor))
        if source[:, 0].shape != target[:, 0].shape:  # other anchor counts or input channels
            return False
        is_weight = target.ndim > 2
        if is_weight:  # random weights on pretrained features would produce large logits
            target.zero_()
        has_same_uncertainty = source_head.spec.uncertainty == self.spec.uncertainty
        common_count = self.class_offset if has_same_uncertainty else UNCERTAINTY_OFFSET
        target[:, :common_count] = source[:, :common_count]
        for target_index, source_index in class_mapping.items():
            source_channel = source_head.class_offset + source_index
            target[:, self.class_offset + target_index] = source[:, source_channel]
        return True
