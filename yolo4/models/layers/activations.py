"""Activation functions, by name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from yolo4.config.components import get_component

LEAKY_RELU_SLOPE = 0.1  # as in Darknet
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "hard_swish": nn.Hardswish,
    "mish": nn.Mish,
    "prelu": nn.PReLU,
    "leaky": partial(nn.LeakyReLU, LEAKY_RELU_SLOPE, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "relu6": partial(nn.ReLU6, inplace=True),
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "linear": nn.Identity,
}


def build_activation(name: str) -> nn.Module:
    """Return the activation for a key of ACTIVATIONS, or for an import path."""
    return get_component(name, ACTIVATIONS)()
