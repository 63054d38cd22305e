"""Fine-tuning: loading pretrained weights, and freezing layers."""

from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor, nn

from yolo4.config.schema import Config
from yolo4.data.classes import match_classes
from yolo4.errors import UserError
from yolo4.log import log_info, log_warning
from yolo4.models.detection_model import DetectionModel
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.darknet_trace import trace_layers
from yolo4.serialization.load import load_torch_model

MAX_LISTED_NAMES = 8  # in one line of the report


def load_pretrained_model(config: Config, trust_code: bool = False) -> ModelBundle | None:
    """Return the model in `train.weights`, or None if that is not set."""
    train = config.train
    if not train.weights:
        return None
    return load_torch_model(
        train.weights, train.weights_cfg, train.weights_names, config, trust_code
    )


@torch.no_grad()
def load_matching_weights(
    source: ModelBundle, model: DetectionModel, config: Config, classes: list[str]
) -> set[str]:
    """Copy every matching layer of `source` into `model`, and report them.

    Output layers are copied by channel, for the classes whose names match.

    Returns:
        The names of the copied layers, without the output layers.

    Raises:
        UserError: If not even the first layer matches.
    """
    target_state = model.state_dict()
    source_state = _rename_source_tensors(source, model, config)
    layers: dict[str, list[str]] = {}  # the tensor names of each layer
    for name, tensor in target_state.items():
        if tensor.is_floating_point():
            layers.setdefault(_get_layer_name(name), []).append(name)
    output_layers = {
        _get_layer_name(f"{name}.weight"): module
        for name, module in model.find_output_layers().items()
    }

    def has_matching_shape(name: str) -> bool:
        return name in source_state and source_state[name].shape == target_state[name].shape

    loaded_layers = {
        layer
        for layer, names in layers.items()
        if layer not in output_layers and all(map(has_matching_shape, names))
    }
    if next(iter(layers)) not in loaded_layers:
        raise UserError(
            f"{config.train.weights} does not match this model, from its first layer on. "
            "Omit the model.* settings to use the architecture of the weights."
        )
    for layer in loaded_layers:
        for name in layers[layer]:
            target_state[name].copy_(source_state[name])

    source_indices = {
        classes.index(target_name): source.classes.index(source_name)
        for source_name, target_name in match_classes(source.classes, classes).items()
    }

    def copy_output_layer(layer: str) -> bool:
        return all(
            name in source_state
            and model.head.copy_output_channels(
                output_layers[layer],
                target_state[name],
                source_state[name],
                source.network.head,
                source_indices,
            )
            for name in layers[layer]
        )

    copied_output_layers = set(filter(copy_output_layer, output_layers))
    copied_layers = loaded_layers | copied_output_layers
    copied_classes = [classes[i] for i in sorted(source_indices)] if copied_output_layers else []
    log_info(f"Loaded {len(copied_layers)} of {len(layers)} layers from {config.train.weights}.")
    _log_names("New layers", [layer for layer in layers if layer not in copied_layers])
    _log_names("Classes carried over", copied_classes)
    _log_names("New classes", [name for name in classes if name not in copied_classes])
    source_count = sum(tensor.is_floating_point() for tensor in source_state.values())
    if unused_count := source_count - sum(len(layers[layer]) for layer in copied_layers):
        log_warning(
            f"{unused_count} tensor(s) of {config.train.weights} have no counterpart in this model."
        )
    return loaded_layers


def freeze_layers(model: DetectionModel, setting: int | Literal["backbone"]) -> None:
    """Freeze the backbone, or the first `setting` convolutions, with their BN statistics.

    Raises:
        UserError: If that leaves no convolution to train.
    """
    frozen_modules = []
    if setting == "backbone":
        frozen_modules = model.backbone.get_backbone_modules()
    elif setting:
        leaves = list(_get_leaf_modules(model).values())
        convolution_indices = [i for i, leaf in enumerate(leaves) if isinstance(leaf, nn.Conv2d)]
        if setting >= len(convolution_indices):
            raise UserError(
                f"train.freeze is {setting}, and the model has {len(convolution_indices)} "
                "convolutions."
            )
        frozen_modules = leaves[: convolution_indices[setting]]
    for module in frozen_modules:
        module.requires_grad_(False).eval()


def count_loaded_convolutions(
    model: DetectionModel, loaded_layers: Collection[str], max_stride: int
) -> int:
    """Count the leading convolutions that are in `loaded_layers`, up to `max_stride`."""
    count = 0
    total_stride = 1
    for name, module in _get_leaf_modules(model).items():
        stride = getattr(module, "stride", 1)
        total_stride *= stride if isinstance(stride, int) else stride[0]
        if total_stride > max_stride:
            break
        if isinstance(module, nn.Conv2d):
            if _get_layer_name(f"{name}.weight") not in loaded_layers:
                break
            count += 1
    return count


def _log_names(title: str, names: list[str]) -> None:
    if not names:
        return
    text = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES} more"
    log_info(f"{title}: {text}.")


def _get_leaf_modules(model: DetectionModel) -> dict[str, nn.Module]:
    """Return the leaf modules, and timm's BN layers, which contain their activations."""
    return {
        name: module
        for name, module in model.named_modules()
        if not list(module.children()) or isinstance(module, nn.BatchNorm2d)
    }


def _get_layer_name(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0].removesuffix(".conv").removesuffix(".norm")


def _rename_source_tensors(
    source: ModelBundle, model: DetectionModel, config: Config
) -> dict[str, Tensor]:
    """Return `source`'s tensors under `model`'s names. Layers of a .cfg are paired by order."""
    state = source.network.state_dict()
    state = {name: tensor for name, tensor in state.items() if not tensor.is_meta}
    if source.config.model.layers == config.model.layers:
        return state
    source_layers = [layer.tensors for layer in trace_layers(source.network) if layer.tensors]
    target_layers = [layer.tensors for layer in trace_layers(model) if layer.tensors]
    renamed_state: dict[str, Tensor] = {}
    for source_names, target_names in zip(source_layers, target_layers, strict=False):
        if len(source_names) != len(target_names) or source_names[0] not in state:
            break
        for source_name, target_name in zip(source_names, target_names, strict=True):
            renamed_state[target_name] = state[source_name]
    return renamed_state
