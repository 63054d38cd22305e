"""The neck of YOLOX (Ge et al. 2021): a path aggregation network that fuses by CSP stages."""

import torch
from torch import Tensor, nn

from yolo4.models.layers.csp import build_csp_stage
from yolo4.models.necks.base import Neck, NeckSpec, upsample


class CSPPAN(Neck):
    """Each fusion has `spec.conv_count` bottlenecks. Every module list is ordered finest first."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        channels, top_channels = spec.channels, spec.in_channels[-1]
        self.head_channels = [channels[0]] * len(channels)
        self.top: nn.Module = nn.Identity()
        if spec.context != "none":
            self.top = spec.build_top_block()
            top_channels = channels[-1]
        self.reduce = nn.ModuleList()
        self.top_down = nn.ModuleList()
        self.down = nn.ModuleList()
        self.bottom_up = nn.ModuleList()
        for level, coarse_channels in enumerate([*channels[1:-1], top_channels]):
            fine_channels = channels[level]
            fused_channels = fine_channels + spec.in_channels[level]
            self.reduce.append(spec.build_conv(coarse_channels, fine_channels))
            self.top_down.append(_build_fusion(spec, fused_channels, fine_channels))
            self.down.append(spec.build_conv(fine_channels, fine_channels, 3, stride=2))
            self.bottom_up.append(_build_fusion(spec, 2 * fine_channels, channels[level + 1]))

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        x = self.top(feature_maps[-1])
        reduced_maps: list[Tensor] = []
        for level in reversed(range(len(self.reduce))):
            reduced_maps.insert(0, self.reduce[level](x))
            x = self.top_down[level](torch.cat([upsample(reduced_maps[0]), feature_maps[level]], 1))
        outputs = [x]
        for down, fuse, reduced in zip(self.down, self.bottom_up, reduced_maps, strict=True):
            outputs.append(fuse(torch.cat([down(outputs[-1]), reduced], 1)))
        return outputs


def _build_fusion(spec: NeckSpec, in_channels: int, out_channels: int) -> nn.Module:
    channels = out_channels // 2
    blocks = nn.Sequential()
    for _ in range(spec.conv_count):
        blocks.append(
            nn.Sequential(
                spec.build_conv(channels, channels), spec.build_conv(channels, channels, 3)
            )
        )
    return build_csp_stage(nn.Identity(), blocks, in_channels, out_channels, spec.activation)
