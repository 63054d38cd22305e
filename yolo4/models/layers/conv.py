"""The convolution block that every network is built from."""

from typing import cast

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from yolo4.models.layers.activations import build_activation

CHANNEL_MULTIPLE = 16  # so that half of a layer's channels still suit tensor cores and SIMD


class ConvNormAct(nn.Module):
    """A convolution, batch normalization (BN) and an activation.

    Args:
        activation: A name such as "silu" or "linear", or an import path.
        padding: By default, the output is smaller than the input by exactly `stride`.
        use_norm: If False, the convolution has a bias in place of BN.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        activation: str,
        stride: int = 1,
        *,
        groups: int = 1,
        dilation: int = 1,
        padding: int | None = None,
        use_norm: bool = True,
    ):
        super().__init__()
        if padding is None:
            padding = (dilation * (kernel_size - 1) + 2 - stride) // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, not use_norm
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels) if use_norm else nn.Identity()
        self.activation = build_activation(activation)
        self.activation_name = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))

    @property
    def is_fusable(self) -> bool:
        """False for subclasses, which may not be affine, as with weight standardization."""
        return type(self.conv) is nn.Conv2d and type(self.norm) is nn.BatchNorm2d

    def fuse_conv_bn(self) -> None:
        """Merge BN into the convolution's weight and bias, in place, for inference."""
        if self.is_fusable:
            self.conv = fuse_conv_bn_eval(self.conv, cast(nn.BatchNorm2d, self.norm))
            self.norm = nn.Identity()


def build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    activation: str,
    stride: int = 1,
    use_depthwise: bool = False,
) -> nn.Module:
    """Return a ConvNormAct. With `use_depthwise`, a 3×3 one becomes a depthwise and a 1×1 one.

    A convolution of the image's three channels stays dense, since separating it saves little.
    """
    if not use_depthwise or kernel_size != 3 or in_channels == 3:
        return ConvNormAct(in_channels, out_channels, kernel_size, activation, stride)
    return nn.Sequential(
        ConvNormAct(in_channels, in_channels, kernel_size, activation, stride, groups=in_channels),
        ConvNormAct(in_channels, out_channels, 1, activation),
    )


def scale_channels(channels: int, width: float) -> int:
    """Return `channels` × `width`, rounded to a positive multiple of CHANNEL_MULTIPLE."""
    return max(1, round(channels * width / CHANNEL_MULTIPLE)) * CHANNEL_MULTIPLE
