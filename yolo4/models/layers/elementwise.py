"""Sums and products of feature maps. They are modules, so that they trace to Darknet layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolo4.models.layers.activations import build_activation

# Darknet's values, so that its weights give the same outputs here.
MIN_WEIGHT, EPS = 1e-3, 1e-4


class WeightedSum(nn.Module):
    """Darknet's shortcut layer. Inputs are zero-padded or cropped to the first one's channels.

    Args:
        weights_per_input: Learned weights of each input: 0, 1, or one for each channel.
        normalization: "relu" or "softmax". It makes the weights positive, with a sum of 1.
    """

    def __init__(
        self,
        input_count: int,
        weights_per_input: int,
        normalization: str = "relu",
        activation: str = "linear",
    ):
        super().__init__()
        self.weights = None
        if weights_per_input:
            self.weights = nn.Parameter(torch.ones(input_count, weights_per_input))
        self.normalization = normalization
        self.activation = build_activation(activation)
        self.activation_name = activation

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.weights is not None:
            weights = self._normalize_weights(self.weights)[..., None, None].to(inputs[0].dtype)
            inputs = tuple(weight * x for weight, x in zip(weights, inputs, strict=True))
        total, *addends = inputs
        for x in addends:
            channel_padding = total.shape[1] - x.shape[1]  # negative padding crops
            if channel_padding:
                x = functional.pad(x, (0, 0, 0, 0, 0, channel_padding))
            total = total + x
        return self.activation(total)

    def _normalize_weights(self, weights: Tensor) -> Tensor:
        if self.normalization == "relu":
            positive_weights = weights.clamp(min=MIN_WEIGHT)
        else:
            positive_weights = (weights - weights.amax(0)).exp()
        return positive_weights / (positive_weights.sum(0) + EPS)


class Multiply(nn.Module):
    """A product. `darknet_kind` is "sam" for an element-wise one, or "scale_channels"."""

    def __init__(self, darknet_kind: str):
        super().__init__()
        self.darknet_kind = darknet_kind

    def forward(self, gate: Tensor, x: Tensor) -> Tensor:
        return gate * x
