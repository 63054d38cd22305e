"""CSPDarknet53, the backbone of YOLOv4."""

from torch import nn

from yolo4.models.backbones.base import BackboneSpec, StagedBackbone
from yolo4.models.layers.csp import CSPStage


class CSPDarknet(StagedBackbone):
    """CSPDarknet53 (Bochkovskiy et al. 2020) at width and depth 1. Without CSP, Darknet53."""

    def __init__(self, spec: BackboneSpec):
        super().__init__()
        channels = spec.scale_channels(32, 64, 128, 256, 512, 1024)
        self.stem = spec.build_conv(3, channels[0], 3)
        self.stages = nn.ModuleList(
            _build_stage(spec, channels[index], channels[index + 1], block_count, index == 0)
            for index, block_count in enumerate((1, 2, 8, 8, 4))
        )
        self.out_channels = channels[-3:]


def _build_stage(
    spec: BackboneSpec, in_channels: int, out_channels: int, block_count: int, is_first: bool
) -> nn.Module:
    bottleneck_channels = out_channels // 2
    main_channels = bottleneck_channels if spec.use_csp and not is_first else out_channels

    def build_branch(_block_index: int) -> nn.Module:
        return nn.Sequential(
            spec.build_conv(main_channels, bottleneck_channels, 1),
            spec.build_conv(bottleneck_channels, main_channels, 3),
        )

    down = spec.build_conv(in_channels, out_channels, 3, stride=2)
    blocks = spec.build_residual_stack(block_count, build_branch)
    if not spec.use_csp:
        return nn.Sequential(down, blocks)
    main = nn.Sequential(
        spec.build_conv(out_channels, main_channels, 1),
        blocks,
        spec.build_conv(main_channels, main_channels, 1),
    )
    bypass = spec.build_conv(out_channels, main_channels, 1)
    merge = spec.build_conv(2 * main_channels, out_channels, 1)
    return CSPStage(down, bypass, main, merge)
