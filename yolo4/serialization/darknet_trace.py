"""Converts a model to Darknet layers by torch.fx tracing. Reading and writing share their order."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from yolo4.config.darknet_layers import ACTIVATION_NAMES, IMAGE_INDEX, format_layer
from yolo4.errors import UserError
from yolo4.models.backbones.timm_backbone import TimmBackbone
from yolo4.models.detection_model import DetectionModel
from yolo4.models.heads.base import DetectionHead
from yolo4.models.heads.coupled_head import CoupledHead
from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.layers.darknet import DarknetMaxPool, Reorg, Route
from yolo4.models.layers.elementwise import Multiply, WeightedSum

DARKNET_ACTIVATIONS = {name: darknet_name for darknet_name, name in ACTIVATION_NAMES.items()}
LEAF_TYPES = (ConvNormAct, WeightedSum, Route, DarknetMaxPool, Reorg, Multiply)
BATCH_NORM_TENSORS = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var")
Options = dict[str, Any]


class TracedLayer(NamedTuple):
    text: str  # as in `model.layers`
    tensors: list[str]  # the state-dict names of its tensors, in the order of a .weights file


class _LayerSpec(NamedTuple):
    kind: str
    options: Options
    tensor_names: Sequence[str] = ()  # relative to the layer's module


class _UnsupportedLayerError(Exception):
    pass


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        # A subclass that overrides `forward` computes something else, so it is traced into.
        has_leaf_forward = any(type(module).forward is leaf.forward for leaf in LEAF_TYPES)
        return has_leaf_forward or super().is_leaf_module(module, name)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if type(module).forward is nn.Identity.forward:
            return args[0]
        try:
            if isinstance(module, TimmBackbone):
                raise _UnsupportedLayerError
            return super().call_module(module, forward, args, kwargs)
        except UserError:
            raise
        except Exception:  # a user's block may raise anything on symbolic inputs
            name = self.submodule_paths.get(module)  # type: ignore[union-attr]
            if name is None:  # it is not registered, so the error names its parent
                raise
            raise _make_unsupported_error(name, module) from None


class _RawOutputModel(nn.Module):
    """The model up to the feature maps that [yolo] layers decode."""

    def __init__(self, network: DetectionModel, head: CoupledHead):
        super().__init__()
        self.backbone = network.backbone
        self.neck = network.neck
        self.head = head

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.head.forward_raw(self.neck(self.backbone(images)))


def trace_layers(network: DetectionModel) -> list[TracedLayer]:
    """Return the Darknet layers that compute what `network` does, in the order of a .cfg file.

    Raises:
        UserError: If a block has no Darknet equivalent. The message names it.
    """
    head = network.head
    if type(head) is not CoupledHead:
        raise _make_unsupported_error("head", head)
    if head.spec.uncertainty != "none":
        raise UserError(
            f"model.head.uncertainty={head.spec.uncertainty} has no Darknet equivalent."
        )
    if head.spec.center_decoding != "sigmoid":
        raise UserError("model.head.center_decoding=linear has no Darknet equivalent.")
    graph = _Tracer().trace(_RawOutputModel(network, head))
    image_node, *nodes, output_node = graph.nodes
    (level_nodes,) = output_node.args
    writer = _DarknetLayerWriter(network, image_node)
    for node in _order_nodes(nodes, network):
        try:
            writer.add_node(node)
        except _UnsupportedLayerError:
            name = _get_module_name(node)
            raise _make_unsupported_error(name, network.get_submodule(name)) from None
        if node in level_nodes:
            writer.add_layer("yolo", _get_yolo_options(head, level_nodes.index(node)))
    return writer.layers


def _order_nodes(nodes: list[fx.Node], network: DetectionModel) -> Iterator[fx.Node]:
    """Yield `nodes` in Darknet's order, in which each level of the head follows its input."""
    head_modules = set(network.head.modules())
    head_nodes = [
        node for node in nodes if network.get_submodule(_get_module_name(node)) in head_modules
    ]
    visited: set[fx.Node] = set()
    for node in nodes:
        for candidate in [node, *head_nodes]:
            is_ready = candidate is node or visited.issuperset(candidate.all_input_nodes)
            if is_ready and candidate not in visited:
                visited.add(candidate)
                yield candidate


class _DarknetLayerWriter:
    def __init__(self, network: DetectionModel, image_node: fx.Node):
        self.layers: list[TracedLayer] = []
        self._network = network
        self._layer_indices = {image_node: IMAGE_INDEX}  # of the layer that computes each node

    def add_layer(self, kind: str, options: Options, tensor_names: Sequence[str] = ()) -> None:
        self.layers.append(TracedLayer(format_layer(kind, options), list(tensor_names)))

    def add_node(self, node: fx.Node) -> None:
        sources: Any
        if node.op == "call_module":
            module = self._network.get_submodule(str(node.target))
            layer = _convert_module(module, self._network.head)
            sources = node.args
        elif _is_channel_chunk(node):
            return  # each use of its outputs becomes a route layer
        else:
            layer, sources = _convert_function(node)
        are_layer_outputs = all(
            isinstance(source, fx.Node) and source in self._layer_indices for source in sources
        )
        if not sources or not are_layer_outputs:
            raise _UnsupportedLayerError
        first_index, *other_indices = [self._layer_indices[source] for source in sources]
        options = layer.options
        if layer.kind == "route":
            options = {"layers": self._format_offsets([first_index, *other_indices])} | options
        else:
            if first_index != len(self.layers) - 1:  # a layer reads the previous one's output
                self.add_layer("route", {"layers": self._format_offsets([first_index])})
            if other_indices:
                options = {"from": self._format_offsets(other_indices)} | options
        self._layer_indices[node] = len(self.layers)
        tensor_names = [f"{node.target}.{name}" for name in layer.tensor_names]
        self.add_layer(layer.kind, options, tensor_names)

    def _format_offsets(self, layer_indices: list[int]) -> str:
        """Return `layer_indices` relative to the next layer."""
        if IMAGE_INDEX in layer_indices:
            raise _UnsupportedLayerError
        return ",".join(str(index - len(self.layers)) for index in layer_indices)


def _convert_module(module: nn.Module, head: DetectionHead) -> _LayerSpec:
    options: Options
    match module:
        case ConvNormAct(norm=nn.BatchNorm2d()):
            options = {"batch_normalize": 1}
            options |= _get_conv_options(module.conv, module.activation_name)
            return _LayerSpec("convolutional", options, [*BATCH_NORM_TENSORS, "conv.weight"])
        case ConvNormAct(norm=nn.Identity()):
            options = _get_conv_options(module.conv, module.activation_name)
            return _LayerSpec("convolutional", options, ["conv.bias", "conv.weight"])
        case nn.Conv2d() if module in head.get_output_layers():
            activation = "sigmoid" if head.spec.size_decoding == "squared" else "linear"
            options = _get_conv_options(module, activation)
            return _LayerSpec("convolutional", options, ["bias", "weight"])
        case nn.MaxPool2d(kernel_size=int(size), stride=int(stride), dilation=1) if (
            module.padding == (size - 1) // 2
        ):
            return _LayerSpec("maxpool", {"size": size, "stride": stride})
        case DarknetMaxPool():
            options = {"size": module.kernel_size, "stride": module.stride}
            if module.padding != module.kernel_size - 1:
                options["padding"] = module.padding
            return _LayerSpec("maxpool", options)
        case nn.AdaptiveAvgPool2d(output_size=1):
            return _LayerSpec("avgpool", {})
        case nn.Upsample(mode="nearest", scale_factor=float(factor)):
            return _LayerSpec("upsample", {"stride": int(factor)})
        case Reorg():
            return _LayerSpec("reorg3d", {"stride": module.stride})
        case Route():
            return _LayerSpec("route", _get_group_options(module.group_count, module.group_index))
        case WeightedSum():
            return _convert_weighted_sum(module)
        case Multiply():
            return _LayerSpec(module.darknet_kind, {})
        case nn.Dropout():
            return _LayerSpec("dropout", {"probability": module.p})
    raise _UnsupportedLayerError


def _convert_weighted_sum(module: WeightedSum) -> _LayerSpec:
    options = {"activation": _get_darknet_activation(module.activation_name)}
    if module.weights is None:
        return _LayerSpec("shortcut", options)
    options["weights_type"] = "per_channel" if module.weights.shape[1] > 1 else "per_feature"
    options["weights_normalization"] = module.normalization
    return _LayerSpec("shortcut", options, ["weights"])


def _convert_function(node: fx.Node) -> tuple[_LayerSpec, Any]:
    """Return the layer for a function call, and its input nodes."""
    match node.target, node.args:
        case torch.cat, (list(sources) | tuple(sources), 1):
            return _LayerSpec("route", {}), sources
        case operator.getitem, (fx.Node() as chunk, int(group_index)) if _is_channel_chunk(chunk):
            source, group_count, _ = chunk.args
            options = _get_group_options(cast(int, group_count), group_index)
            return _LayerSpec("route", options), [source]
        case functional.interpolate, sources if node.kwargs.get("mode") == "nearest":
            if isinstance(factor := node.kwargs.get("scale_factor"), float):
                return _LayerSpec("upsample", {"stride": int(factor)}), sources
    raise _UnsupportedLayerError


def _is_channel_chunk(node: fx.Node) -> bool:
    match node.target, node.args:
        case "chunk", (_, int(), 1):
            return True
    return False


def _get_conv_options(conv: nn.Conv2d, activation: str) -> Options:
    if type(conv).forward is not nn.Conv2d.forward or isinstance(conv.padding, str):
        raise _UnsupportedLayerError
    size = conv.kernel_size[0]
    dilation = conv.dilation[0]
    padding = conv.padding[0] // dilation
    options: Options = {"filters": conv.out_channels, "size": size, "stride": conv.stride[0]}
    if padding == size // 2:
        options["pad"] = 1
    else:
        options["padding"] = padding
    if conv.groups > 1:
        options["groups"] = conv.groups
    if dilation > 1:
        options["dilation"] = dilation
    return options | {"activation": _get_darknet_activation(activation)}


def _get_darknet_activation(name: str) -> str:
    if name not in DARKNET_ACTIVATIONS:
        raise UserError(f"The {name} activation has no Darknet equivalent.")
    return DARKNET_ACTIVATIONS[name]


def _get_group_options(group_count: int, group_index: int) -> Options:
    return {"groups": group_count, "group_id": group_index} if group_count > 1 else {}


def _get_yolo_options(head: CoupledHead, level: int) -> Options:
    anchors = [anchor for level_anchors in head.prior_sizes for anchor in level_anchors]
    anchors_per_level = len(head.prior_sizes[0])
    anchor_indices = range(level * anchors_per_level, (level + 1) * anchors_per_level)
    return {
        "mask": ",".join(map(str, anchor_indices)),
        "anchors": ",".join(f"{width:g},{height:g}" for width, height in anchors),
        "classes": head.spec.class_count,
        "num": len(anchors),
        "scale_x_y": head.spec.xy_scales[level],
        "new_coords": int(head.spec.size_decoding == "squared"),
    }


def _get_module_name(node: fx.Node) -> str:
    """Return the qualified name of the innermost module that `node` belongs to."""
    name, _ = next(reversed(node.meta["nn_module_stack"].values()))
    return str(name)


def _make_unsupported_error(name: str, module: nn.Module) -> UserError:
    return UserError(f"The {type(module).__name__} block at {name} has no Darknet equivalent.")
