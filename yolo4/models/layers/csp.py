"""Cross-stage partial (CSP) connections, in which half of the channels bypass a stage's blocks."""

import torch
from torch import Tensor, nn

from yolo4.models.layers.conv import ConvNormAct


class CSPStage(nn.Module):
    """A cross-stage partial stage (Wang et al. 2020): `merge` joins `main` and `bypass`."""

    def __init__(self, down: nn.Module, bypass: nn.Module, main: nn.Module, merge: nn.Module):
        super().__init__()
        self.down = down
        self.bypass = bypass
        self.main = main
        self.merge = merge

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        bypass = self.bypass(x)  # before `main`: Darknet files store layers in execution order
        return self.merge(torch.cat([self.main(x), bypass], 1))


def build_csp_stage(
    down: nn.Module, blocks: nn.Module, in_channels: int, out_channels: int, activation: str
) -> CSPStage:
    """Return YOLOX's form of the stage. `down` gives `in_channels`.

    `blocks` take and return half of `out_channels`.
    """
    main_channels = out_channels // 2
    bypass = ConvNormAct(in_channels, main_channels, 1, activation)
    main = nn.Sequential(ConvNormAct(in_channels, main_channels, 1, activation), blocks)
    return CSPStage(down, bypass, main, ConvNormAct(out_channels, out_channels, 1, activation))
