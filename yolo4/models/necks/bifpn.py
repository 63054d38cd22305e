"""The bidirectional feature pyramid network of EfficientDet (Tan et al. 2020)."""

from torch import Tensor, nn

from yolo4.models.layers.elementwise import WeightedSum
from yolo4.models.necks.base import Neck, NeckSpec, upsample


class BiFPNLayer(nn.Module):
    """A top-down path, then a bottom-up path. Each node is a weighted sum and a convolution."""

    def __init__(self, spec: NeckSpec, channels: int):
        super().__init__()
        level_count = len(spec.in_channels)
        top_down_input_counts = [2] * (level_count - 1)
        bottom_up_input_counts = [3] * (level_count - 2) + [2]  # middle levels add their input
        input_counts = top_down_input_counts + bottom_up_input_counts
        self.pool = nn.MaxPool2d(2)
        self.sums = nn.ModuleList(WeightedSum(count, weights_per_input=1) for count in input_counts)
        self.convs = nn.ModuleList(spec.build_conv(channels, channels, 3) for _ in input_counts)

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        outputs, top_level = list(feature_maps), len(feature_maps) - 1
        for node, level in enumerate(reversed(range(top_level))):
            inputs = [upsample(outputs[level + 1]), feature_maps[level]]
            outputs[level] = self.convs[node](self.sums[node](*inputs))
        for node, level in enumerate(range(1, top_level + 1), start=top_level):
            inputs = [self.pool(outputs[level - 1]), outputs[level]]
            if level < top_level:
                inputs.append(feature_maps[level])
            outputs[level] = self.convs[node](self.sums[node](*inputs))
        return outputs


class BiFPN(Neck):
    """`spec.conv_count` BiFPN layers, all with the channels of the finest level."""

    def __init__(self, spec: NeckSpec):
        super().__init__(spec)
        channels = spec.channels[0]
        self.out_channels = [channels] * len(spec.in_channels)
        self.top = spec.build_top_block()
        self.lateral = nn.ModuleList(
            spec.build_conv(in_channels, channels)
            for in_channels in [*spec.in_channels[:-1], spec.channels[-1]]
        )
        self.rounds = nn.Sequential(*(BiFPNLayer(spec, channels) for _ in range(spec.conv_count)))

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        inputs = [*feature_maps[:-1], self.top(feature_maps[-1])]
        return self.rounds([conv(x) for conv, x in zip(self.lateral, inputs, strict=True)])
