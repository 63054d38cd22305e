"""The backbone and neck of a Darknet .cfg, as one module."""

from torch import Tensor, nn

from yolo4.config.darknet_layers import (
    ACTIVATION_NAMES,
    IMAGE_INDEX,
    DarknetLayer,
    find_yolo_layers,
)
from yolo4.models.backbones.base import Backbone
from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.layers.darknet import DarknetMaxPool, Reorg, Route
from yolo4.models.layers.elementwise import Multiply, WeightedSum


class DarknetGraph(Backbone):
    """Runs every layer but the [yolo] layers and their convolutions, which the head provides."""

    def __init__(self, layers: list[DarknetLayer]):
        super().__init__()
        yolo_indices = find_yolo_layers(layers)
        head_indices = {*yolo_indices, *(index - 1 for index in yolo_indices)}
        channels = {IMAGE_INDEX: 3} | {index: layer.channels for index, layer in enumerate(layers)}
        self.output_indices = [index - 2 for index in yolo_indices]
        self.out_channels = [channels[index] for index in self.output_indices]
        self.strides = tuple(layers[index].stride for index in yolo_indices)
        self.layers = nn.ModuleDict()
        self.source_indices = {}  # by layer index, as is last_consumers
        self.last_consumers = {}
        for index, layer in enumerate(layers):
            if index not in head_indices:
                self.layers[str(index)] = _build_layer(layer, channels[layer.inputs[0]])
                self.source_indices[index] = layer.inputs
                self.last_consumers.update(dict.fromkeys(layer.inputs, index))

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = {IMAGE_INDEX: images}
        for index, sources in self.source_indices.items():
            outputs[index] = self.layers[str(index)](*(outputs[source] for source in sources))
            for source in sources:
                if self.last_consumers[source] == index and source not in self.output_indices:
                    outputs.pop(source, None)  # frees its memory
        return [outputs[index] for index in self.output_indices]

    def get_backbone_modules(self) -> list[nn.Module]:
        """Return the layers before the first head's input, since a .cfg marks no backbone."""
        end_index = min(self.output_indices)
        return [layer for index, layer in self.layers.items() if int(index) < end_index]


def _build_layer(layer: DarknetLayer, in_channels: int) -> nn.Module:
    options = layer.options
    activation = ACTIVATION_NAMES[options.get("activation", "linear")]
    match layer.kind:
        case "convolutional":
            return ConvNormAct(
                in_channels,
                layer.channels,
                options["size"],
                activation,
                options["stride"],
                groups=options["groups"],
                dilation=options["dilation"],
                padding=options["padding"],
                use_norm=bool(options["batch_normalize"]),
            )
        case "maxpool":
            return DarknetMaxPool(options["size"], options["stride"], options["padding"])
        case "avgpool":
            return nn.AdaptiveAvgPool2d(1)
        case "upsample":
            return nn.Upsample(scale_factor=float(options["stride"]))
        case "reorg3d":
            return Reorg(options["stride"])
        case "route":
            return Route(options["groups"], options["group_id"])
        case "shortcut":
            weight_counts = {"none": 0, "per_feature": 1, "per_channel": in_channels}
            return WeightedSum(
                len(layer.inputs),
                weight_counts[options["weights_type"]],
                options["weights_normalization"],
                activation,
            )
        case "dropout":
            return nn.Dropout(options["probability"])
        case _:  # sam and scale_channels
            return Multiply(layer.kind)
