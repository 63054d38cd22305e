"""CSPResNeXt50, as in Darknet's csresnext50-panet-spp.cfg."""

import math

from torch import nn

from yolo4.models.backbones.base import BackboneSpec, StagedBackbone
from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.layers.csp import CSPStage

CARDINALITY = 32


class CSPResNeXt(StagedBackbone):
    def __init__(self, spec: BackboneSpec):
        super().__init__()
        widths = spec.scale_channels(128, 256, 512, 1024)
        self.stem = spec.build_conv(3, widths[0] // 2, 7, stride=2)
        self.stages = nn.ModuleList(
            _build_stage(spec, widths[index], block_count, index)
            for index, block_count in enumerate((3, 3, 5, 2))
        )
        self.out_channels = [2 * width for width in widths[-3:]]


def _build_stage(spec: BackboneSpec, width: int, block_count: int, stage_index: int) -> nn.Module:
    """Return a stage with `width` channels in its grouped convolutions, and 2 × `width` outputs."""
    groups = math.gcd(CARDINALITY, width // 4)
    in_channels = width if stage_index else width // 2
    block_channels = width if spec.use_csp else 2 * width
    # The .cfg's first block may take fewer channels than it returns. A weighted sum cannot.
    first_block_channels = in_channels if spec.use_csp and not spec.use_miwrc else block_channels
    split_activation = "linear" if stage_index in (1, 2) else spec.activation

    def build_grouped_conv(stride: int) -> nn.Module:
        return ConvNormAct(width, width, 3, spec.activation, stride, groups=groups)

    def build_branch(block_index: int) -> nn.Module:
        return nn.Sequential(
            spec.build_conv(block_channels if block_index else first_block_channels, width, 1),
            build_grouped_conv(stride=1),
            ConvNormAct(width, block_channels, 1, "linear"),
        )

    down = build_grouped_conv(stride=2) if stage_index else nn.MaxPool2d(2)
    projection = ConvNormAct(in_channels, first_block_channels, 1, split_activation)
    blocks = spec.build_residual_stack(block_count, build_branch, spec.activation)
    if not spec.use_csp:
        return nn.Sequential(down, projection, blocks)
    bypass = ConvNormAct(in_channels, width, 1, split_activation)
    merge = spec.build_conv(2 * width, 2 * width, 1)
    main = nn.Sequential(projection, blocks, spec.build_conv(width, width, 1))
    return CSPStage(down, bypass, main, merge)
