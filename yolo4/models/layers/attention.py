"""Attention blocks. Each takes its channel count, and keeps the shape of its input."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from yolo4.config.components import get_component
from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.layers.elementwise import Multiply

REDUCTION_RATIO, MIN_HIDDEN_CHANNELS = 16, 8  # of a channel gate's bottleneck


class SqueezeExcite(nn.Module):
    """Squeeze and excitation (Hu et al. 2018): one gate for each channel, from its mean."""

    def __init__(self, channels: int):
        super().__init__()
        self.squeeze = nn.AdaptiveAvgPool2d(1)
        self.excite = _build_bottleneck(channels, "sigmoid")
        self.apply_gate = Multiply("scale_channels")

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_gate(self.excite(self.squeeze(x)), x)


class SAM(nn.Module):
    """YOLOv4's spatial attention module: one gate for each element, with no pooling."""

    def __init__(self, channels: int):
        super().__init__()
        self.gate = ConvNormAct(channels, channels, 1, "sigmoid")
        self.apply_gate = Multiply("sam")

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_gate(self.gate(x), x)


class PooledSAM(nn.Module):
    """CBAM's spatial attention: one gate for each position, from the channels' max and mean."""

    def __init__(self, channels: int):
        super().__init__()
        self.gate = ConvNormAct(2, 1, 7, "sigmoid")

    def forward(self, x: Tensor) -> Tensor:
        pooled = torch.cat([x.max(1, keepdim=True).values, x.mean(1, keepdim=True)], 1)
        return self.gate(pooled) * x


class CBAM(nn.Module):
    """A channel gate from each channel's mean and max, then a spatial gate (Woo et al. 2018)."""

    def __init__(self, channels: int):
        super().__init__()
        self.shared = _build_bottleneck(channels, "linear")
        self.spatial = PooledSAM(channels)

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((2, 3), keepdim=True)
        maximum = x.flatten(2).max(2).values[..., None, None]
        channel_gate = (self.shared(mean) + self.shared(maximum)).sigmoid()
        return self.spatial(channel_gate * x)


def _build_bottleneck(channels: int, activation: str) -> nn.Sequential:
    hidden_channels = max(MIN_HIDDEN_CHANNELS, channels // REDUCTION_RATIO)
    return nn.Sequential(
        ConvNormAct(channels, hidden_channels, 1, "relu", use_norm=False),
        ConvNormAct(hidden_channels, channels, 1, activation, use_norm=False),
    )


ATTENTION_BLOCKS: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "se": SqueezeExcite,
    "sam": SAM,
    "pooled_sam": PooledSAM,
    "cbam": CBAM,
}


def build_attention(name: str, channels: int) -> nn.Module:
    """Return the block for a key of ATTENTION_BLOCKS, or for an import path."""
    return get_component(name, ATTENTION_BLOCKS)(channels)
