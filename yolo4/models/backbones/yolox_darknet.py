"""The CSPDarknet of YOLOX (Ge et al. 2021)."""

from torch import nn

from yolo4.models.backbones.base import BackboneSpec, StagedBackbone
from yolo4.models.layers.context import SPP
from yolo4.models.layers.csp import build_csp_stage


class YoloxDarknet(StagedBackbone):
    """YOLOX-L's backbone at width and depth 1. Its last stage contains SPP."""

    def __init__(self, spec: BackboneSpec):
        super().__init__()
        stem_channels = 8 * max(1, round(8 * spec.width))
        # This equals YOLOX's Focus layer, which is space to depth and then a 3×3 convolution.
        self.stem = spec.build_conv(3, stem_channels, 6, stride=2)
        self.stages = nn.ModuleList(
            _build_stage(spec, stem_channels << index, block_count, is_last=index == 3)
            for index, block_count in enumerate((3, 9, 9, 3))
        )
        self.out_channels = [stem_channels << index for index in (2, 3, 4)]


def _build_stage(
    spec: BackboneSpec, in_channels: int, block_count: int, is_last: bool
) -> nn.Module:
    out_channels = 2 * in_channels
    main_channels = in_channels if spec.use_csp else out_channels

    def build_branch(_block_index: int) -> nn.Module:
        return nn.Sequential(
            spec.build_conv(main_channels, in_channels, 1),
            spec.build_conv(in_channels, main_channels, 3),
        )

    down = spec.build_conv(in_channels, out_channels, 3, stride=2)
    blocks: nn.Module
    if is_last:  # its blocks have no skip connections
        spp = SPP(in_channels, spec.activation)
        reduce = spec.build_conv(out_channels, in_channels, 1)
        down = nn.Sequential(down, reduce, spp, spec.build_conv(spp.out_channels, out_channels, 1))
        blocks = nn.Sequential(*map(build_branch, range(spec.scale_depth(block_count))))
    else:
        blocks = spec.build_residual_stack(block_count, build_branch)
    if not spec.use_csp:
        return nn.Sequential(down, blocks)
    return build_csp_stage(down, blocks, out_channels, out_channels, spec.activation)
