"""Validation and shape inference for Darknet layers.

`model.layers` lists layer specs: a kind, then key=value options, as in "maxpool size=2 stride=2".
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

MAX_LAYERS = 2000
MAX_OPTION_VALUE = 65536
MAX_STRIDE = 128
IMAGE_INDEX = -1  # the layer index that denotes the input image
GLOBAL_STRIDE = 0  # the stride that denotes a globally pooled, 1×1 feature map

# The options that define the architecture, with Darknet's defaults. −1: derived from another one.
LAYER_DEFAULTS: dict[str, dict[str, Any]] = {
    "convolutional": {
        **{"batch_normalize": 0, "cbn": 0, "filters": 1, "size": 1, "stride": 1, "pad": 0},
        **{"padding": 0, "groups": 1, "dilation": 1, "activation": "logistic"},
    },
    "maxpool": {"size": -1, "stride": 1, "padding": -1},
    "avgpool": {},
    "upsample": {"stride": 2},
    "reorg3d": {"stride": 1},
    "route": {"layers": (), "groups": 1, "group_id": 0},
    "shortcut": {
        **{"from": (), "activation": "linear"},
        **{"weights_type": "none", "weights_normalization": "none"},
    },
    "sam": {"from": ()},
    "scale_channels": {"from": ()},
    "dropout": {"probability": 0.2},
    "yolo": {},
}
ACTIVATION_NAMES = {"swish": "silu", "logistic": "sigmoid"} | {
    name: name for name in ("linear", "leaky", "mish", "relu", "relu6", "selu")
}
_OPTION_CHOICES = {
    "activation": list(ACTIVATION_NAMES),
    "weights_type": ["none", "per_feature", "per_channel"],
    "weights_normalization": ["none", "relu", "softmax"],
}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")


class DarknetLayerError(ValueError):
    """The layer at `index` is invalid or unsupported."""

    def __init__(self, index: int, kind: str, cause: object):
        super().__init__(f"layer {index} [{kind}]: {cause}")
        self.index = index


class DarknetLayer(NamedTuple):
    kind: str
    options: dict[str, Any]
    inputs: tuple[int, ...]  # layer indices, or IMAGE_INDEX
    channels: int  # of the output
    stride: int  # of the output, relative to the image


class _FeatureShape(NamedTuple):
    channels: int
    stride: int


_IMAGE_SHAPE = _FeatureShape(channels=3, stride=1)


def format_layer(kind: str, options: Mapping[str, object]) -> str:
    """Return the layer spec of `kind` with `options`."""
    return " ".join([kind, *(f"{key}={value}" for key, value in options.items())])


def split_layer_spec(layer_spec: str) -> tuple[str, dict[str, str]]:
    """Return the kind and the unparsed options of `layer_spec`."""
    kind, *pairs = layer_spec.split() or [""]
    return kind, {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


def parse_option(key: str, text: str, default: Any) -> Any:
    """Parse `text` as the type of `default`. As in Darknet, text after a number is ignored.

    Raises:
        ValueError: If `text` is not a valid value of `key`.
    """
    if isinstance(default, str):
        choices = _OPTION_CHOICES[key]
        if text not in choices:
            hint = " Darknet has no comments after a value." if "#" in text else ""
            raise ValueError(f"{key} is {text!r}; expected {' | '.join(choices)}.{hint}")
        return text
    if isinstance(default, tuple):
        items = re.split("[#;]", text)[0].rstrip(",").split(",")
        return tuple(parse_option(key, item, default[0] if default else 0) for item in items)
    match = _NUMBER_PATTERN.match(text)
    if not match or abs(float(match[0])) > MAX_OPTION_VALUE:
        raise ValueError(f"{key} is {text[:40]!r}; expected a number up to {MAX_OPTION_VALUE}")
    return type(default)(float(match[0]))


@lru_cache(maxsize=16)
def parse_layer_graph(layer_specs: tuple[str, ...]) -> list[DarknetLayer]:
    """Validate `layer_specs`, and infer each layer's inputs, output channels and stride.

    Raises:
        DarknetLayerError: If a layer is invalid or unsupported.
        ValueError: If there is no [yolo] layer.
    """
    layers: list[DarknetLayer] = []
    for index, layer_spec in enumerate(layer_specs):
        kind, raw_options = split_layer_spec(layer_spec)
        try:
            if index == MAX_LAYERS:
                raise ValueError(f"exceeds the limit of {MAX_LAYERS} layers")
            if kind not in LAYER_DEFAULTS:
                raise ValueError(f"not supported; expected one of: {', '.join(LAYER_DEFAULTS)}")
            defaults = LAYER_DEFAULTS[kind]
            if unknown_keys := raw_options.keys() - defaults.keys():
                raise ValueError(f"{min(unknown_keys)} is not supported")
            options = {
                key: parse_option(key, text, defaults[key]) for key, text in raw_options.items()
            }
            layers.append(_infer_layer(kind, defaults | options, layers))
        except ValueError as error:
            raise DarknetLayerError(index, kind, str(error).rstrip(".")) from None
    if not find_yolo_layers(layers):
        raise ValueError("there is no [yolo] layer")
    return layers


def find_yolo_layers(layers: list[DarknetLayer]) -> list[int]:
    """Return the indices of the [yolo] layers, in order of increasing stride."""
    indices = [index for index, layer in enumerate(layers) if layer.kind == "yolo"]
    return sorted(indices, key=lambda index: layers[index].stride)


def _infer_layer(
    kind: str, options: dict[str, Any], previous_layers: list[DarknetLayer]
) -> DarknetLayer:
    """Validate one layer, fill in its derived `options`, and infer its output shape."""
    inputs = _resolve_inputs(kind, options, previous_layers)
    input_shapes = [_get_output_shape(previous_layers, index) for index in inputs]
    channels, stride = input_shapes[0]
    for key in ("filters", "stride", "groups", "dilation"):
        if options.get(key, 1) < 1:
            raise ValueError(f"{key} must be at least 1")
    if kind in ("route", "shortcut", "sam") and len({shape.stride for shape in input_shapes}) > 1:
        raise ValueError("its input feature maps differ in size")

    match kind:
        case "convolutional":
            _resolve_conv_options(options, channels)
            channels = options["filters"]
            stride *= options["stride"]
        case "maxpool":
            if options["size"] < 0:
                options["size"] = options["stride"]
            if options["padding"] < 0:
                options["padding"] = options["size"] - 1
            _check_output_size(options["size"], options["padding"], options["stride"])
            stride *= options["stride"]
        case "avgpool":
            stride = GLOBAL_STRIDE
        case "upsample":
            if stride % options["stride"]:
                raise ValueError("its output is larger than the image")
            stride //= options["stride"]
        case "reorg3d":
            channels *= options["stride"] ** 2
            stride *= options["stride"]
        case "route":
            groups = options["groups"]
            if not 0 <= options["group_id"] < groups:
                raise ValueError("group_id must be less than groups")
            if any(shape.channels % groups for shape in input_shapes):
                raise ValueError("groups must divide the channels")
            channels = sum(shape.channels for shape in input_shapes) // groups
        case "shortcut":
            is_weighted = options["weights_type"] != "none"
            is_normalized = options["weights_normalization"] != "none"
            if is_weighted != is_normalized:
                raise ValueError("weights_type and weights_normalization must be set together")
            if is_weighted and len(set(input_shapes)) > 1:
                raise ValueError("its weighted inputs differ in channel count")
        case "sam" | "scale_channels":
            if len(input_shapes) != 2 or input_shapes[1].channels != channels:
                raise ValueError(
                    "it needs one `from` layer, with the channels of the previous layer"
                )
            if kind == "scale_channels" and stride != GLOBAL_STRIDE:
                raise ValueError("the previous layer's output must be 1×1")
            stride = input_shapes[1].stride
        case "dropout":
            if not 0 <= options["probability"] < 1:
                raise ValueError("probability must be from 0 to 1")
        case "yolo":
            if not (previous_layers and _is_output_conv(previous_layers[-1])):
                raise ValueError("it must follow a 1×1 convolution without batch norm")
            if stride == GLOBAL_STRIDE:
                raise ValueError("its input feature map is 1×1")
    if stride != GLOBAL_STRIDE and MAX_STRIDE % stride:
        raise ValueError(f"its stride must divide {MAX_STRIDE}")
    return DarknetLayer(kind, options, inputs, channels, stride)


def _resolve_inputs(
    kind: str, options: dict[str, Any], previous_layers: list[DarknetLayer]
) -> tuple[int, ...]:
    """Return the absolute indices of a layer's inputs. Darknet's negative indices are relative."""
    layer_index = len(previous_layers)
    key = "layers" if kind == "route" else "from"
    if options.get(key) == ():
        raise ValueError(f"{key} is missing")
    inputs = [index + layer_index if index < 0 else index for index in options.get(key, ())]
    if not all(0 <= index < layer_index for index in inputs):
        raise ValueError(f"{key} must name earlier layers")
    if kind != "route":
        inputs.insert(0, layer_index - 1)
    for index in inputs:
        input_and_successor = previous_layers[index : index + 2]
        if index != IMAGE_INDEX and any(layer.kind == "yolo" for layer in input_and_successor):
            raise ValueError("it reads the output of a [yolo] layer or of its convolution")
    return tuple(inputs)


def _get_output_shape(layers: list[DarknetLayer], index: int) -> _FeatureShape:
    if index == IMAGE_INDEX:
        return _IMAGE_SHAPE
    return _FeatureShape(layers[index].channels, layers[index].stride)


def _resolve_conv_options(options: dict[str, Any], in_channels: int) -> None:
    """Fill in a convolution's derived `options` as Darknet does, and validate them."""
    kernel_size = options["size"]
    options["batch_normalize"] = options["batch_normalize"] or options["cbn"]
    if kernel_size == 1:
        options["dilation"] = 1
    if options["pad"]:
        options["padding"] = kernel_size // 2
    options["padding"] *= options["dilation"]
    window_size = options["dilation"] * (kernel_size - 1) + 1
    _check_output_size(window_size, 2 * options["padding"], options["stride"])
    groups = options["groups"]
    if in_channels % groups or options["filters"] % groups:
        raise ValueError(f"{groups} groups do not divide its channels")


def _is_output_conv(layer: DarknetLayer) -> bool:
    expected_options = {"size": 1, "stride": 1, "groups": 1, "batch_normalize": 0}
    return layer.kind == "convolutional" and expected_options.items() <= layer.options.items()


def _check_output_size(window_size: int, total_padding: int, stride: int) -> None:
    """Raise a ValueError unless the output size is exactly the input size divided by `stride`."""
    if window_size <= 0 or total_padding < 0 or (total_padding - window_size) // stride != -1:
        raise ValueError("its size and padding must downsample the input by exactly its stride")
