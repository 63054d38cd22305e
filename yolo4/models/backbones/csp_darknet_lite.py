"""The `lean` backbone, which the `small` recipe uses."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from yolo4.models.backbones.base import BackboneSpec, StagedBackbone


class CSPLiteStage(nn.Module):
    """A CSP stage that splits its channels by slicing, in place of two 1×1 convolutions."""

    def __init__(self, spec: BackboneSpec, in_channels: int, out_channels: int):
        super().__init__()
        main_channels = out_channels // 2 if spec.use_csp else out_channels

        def build_branch(_block_index: int) -> nn.Module:
            return nn.Sequential(
                spec.build_conv(main_channels, main_channels, 3),
                spec.build_conv(main_channels, main_channels, 3),
            )

        self.use_csp = spec.use_csp
        self.down = spec.build_conv(in_channels, out_channels, 3, stride=2)
        self.main = spec.build_residual_stack(1, build_branch)
        self.merge = spec.build_conv(out_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if not self.use_csp:
            return self.merge(self.main(x))
        bypass, main = x.chunk(2, 1)
        return self.merge(torch.cat([self.main(main), bypass], 1))


class CSPDarknetLite(StagedBackbone):
    """A backbone of few layers, mostly 3×3, with no feature map finer than stride 4.

    On large feature maps, BN and activations take more time than the convolutions.
    """

    def __init__(self, spec: BackboneSpec):
        super().__init__()
        channels = spec.scale_channels(32, 64, 96, 128)
        self.stem = spec.build_conv(3, channels[0], 4, stride=4)
        self.stages = nn.ModuleList(
            CSPLiteStage(spec, in_channels, out_channels)
            for in_channels, out_channels in pairwise(channels)
        )
        self.out_channels = channels[-3:]
