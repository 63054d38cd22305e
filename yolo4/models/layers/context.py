"""Context blocks, which enlarge the receptive field of the coarsest feature map."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.layers.elementwise import WeightedSum


class ContextBlock(nn.Module):
    """Maps [B, in_channels, H, W] to [B, out_channels, H, W].

    A subclass that changes the number of channels sets `out_channels`.
    """

    def __init__(self, in_channels: int, activation: str):
        super().__init__()
        self.out_channels = in_channels


class SPP(ContextBlock):
    """Spatial pyramid pooling: max pools of size 13, 9 and 5, concatenated with the input."""

    def __init__(self, in_channels: int, activation: str):
        super().__init__(in_channels, activation)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)  # each repetition adds 4 to the size
        self.out_channels = 4 * in_channels

    def forward(self, x: Tensor) -> Tensor:
        pooled_5 = self.pool(x)
        pooled_9 = self.pool(pooled_5)
        pooled_13 = self.pool(pooled_9)
        return torch.cat([pooled_13, pooled_9, pooled_5, x], 1)


class GridSPP(ContextBlock):
    """SPP-Net's max pools onto fixed grids (He et al. 2015), each upsampled to the input's size."""

    GRID_SIZES = (1, 2, 4)

    def __init__(self, in_channels: int, activation: str):
        super().__init__(in_channels, activation)
        self.out_channels = (1 + len(self.GRID_SIZES)) * in_channels

    def forward(self, x: Tensor) -> Tensor:
        outputs = [x]
        for grid_size in self.GRID_SIZES:
            pooled_rows = self._pool_last_axis(x, grid_size)
            outputs.append(self._pool_last_axis(pooled_rows.mT, grid_size).mT)
        return torch.cat(outputs, 1)

    @staticmethod
    def _pool_last_axis(x: Tensor, bin_count: int) -> Tensor:
        """Pool and upsample with a mask, since ONNX has no adaptive pooling for dynamic sizes."""
        length = x.shape[-1]
        cells = torch.arange(length, device=x.device)
        scaled_starts = torch.arange(bin_count, device=x.device)[:, None] * length
        starts_before_end = cells * bin_count < scaled_starts + length
        ends_after_start = (cells + 1) * bin_count > scaled_starts
        masked = torch.where(starts_before_end & ends_after_start, x[..., None, :], -torch.inf)
        return masked.max(-1).values.index_select(-1, cells * bin_count // length)


class ASPP(ContextBlock):
    """Atrous spatial pyramid pooling (Chen et al. 2017), with dilations halved for stride 32."""

    def __init__(self, in_channels: int, activation: str):
        super().__init__(in_channels, activation)
        channels = in_channels
        self.branches = nn.ModuleList([ConvNormAct(channels, channels, 1, activation)])
        for dilation in (3, 6, 9):
            self.branches.append(ConvNormAct(channels, channels, 3, activation, dilation=dilation))
        # The global pooling branch has one value for each image: too few for batch statistics.
        self.overall = ConvNormAct(channels, channels, 1, activation, use_norm=False)
        self.merge = ConvNormAct(5 * channels, channels, 1, activation)

    def forward(self, x: Tensor) -> Tensor:
        global_features = self.overall(x.mean((2, 3), keepdim=True)).expand_as(x)
        local_features = [branch(x) for branch in self.branches]
        return self.merge(torch.cat([*local_features, global_features], 1))


class RFB(ContextBlock):
    """Receptive field block (Liu et al. 2018): deeper branches end in larger dilations."""

    def __init__(self, in_channels: int, activation: str):
        super().__init__(in_channels, activation)
        hidden_channels = in_channels // 4
        self.branches = nn.ModuleList()
        for depth, dilation in enumerate((2, 3, 5)):
            branch = nn.Sequential(ConvNormAct(in_channels, hidden_channels, 1, activation))
            for _ in range(depth):
                branch.append(ConvNormAct(hidden_channels, hidden_channels, 3, activation))
            branch.append(
                ConvNormAct(hidden_channels, hidden_channels, 3, "linear", dilation=dilation)
            )
            self.branches.append(branch)
        self.merge = ConvNormAct(3 * hidden_channels, in_channels, 1, "linear")
        self.bypass = ConvNormAct(in_channels, in_channels, 1, "linear")
        self.add = WeightedSum(2, weights_per_input=0, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        merged = self.merge(torch.cat([branch(x) for branch in self.branches], 1))
        return self.add(self.bypass(x), merged)


CONTEXT_BLOCKS: dict[str, Callable[[int, str], ContextBlock]] = {
    "spp": SPP,
    "grid_spp": GridSPP,
    "aspp": ASPP,
    "rfb": RFB,
}
