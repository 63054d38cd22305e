"""An attention block, an activation and a context block."""

import torch
from torch import Tensor, nn

from yolo4.models import ContextBlock, ConvNormAct


class Gain(nn.Module):
    """One learned gate for each channel."""

    def __init__(self, channels: int):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain.sigmoid()


class QuickGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * (1.702 * x).sigmoid()


class DilatedContext(ContextBlock):
    def __init__(self, in_channels: int, activation: str):
        super().__init__(in_channels, activation)
        self.conv = ConvNormAct(in_channels, in_channels, 3, activation, dilation=3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x)
