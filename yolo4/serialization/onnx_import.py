"""Loads ONNX files that yolo4 exported: as they are, or with their PyTorch model recovered."""

import base64
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from yolo4.config.components import CodeTrust, check_code_is_trusted
from yolo4.errors import UserError, import_optional_dependency
from yolo4.models.detection_model import DetectionModel
from yolo4.models.factory import build_model
from yolo4.models.layers.conv import ConvNormAct
from yolo4.serialization.bundle import (
    ExportedModel,
    ModelBundle,
    make_mismatch_error,
    parse_metadata,
)
from yolo4.serialization.safetensors_io import serialize_tensors

INPUT_NAME = "images"
NMS_OUTPUT_NAME = "detections"
INITIALIZER_PREFIX = "network."  # the attribute of DeployModel
# The metadata entry with every tensor but the fused convolution weights, which the graph has.
UNFUSED_STATE_KEY = "unfolding"


def import_onnxruntime(module_name: str = "onnxruntime") -> Any:
    """Import onnxruntime or one of its submodules, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_optional_dependency(module_name, "onnx")


def create_session_options() -> Any:
    """Return onnxruntime's session options, with only fatal errors logged."""
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = 4
    return options


def load_onnx(path: Path) -> ExportedModel:
    """Return the content and the metadata of an ONNX file.

    Raises:
        UserError: If the file is corrupt, or yolo4 did not write it.
    """
    runtime = import_onnxruntime()
    content = path.read_bytes()
    options = create_session_options()  # this session only validates the file and reads metadata
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise _make_corrupt_file_error(path, error) from None
    metadata = parse_metadata(path, session.get_modelmeta().custom_metadata_map)
    has_nms = [output.name for output in session.get_outputs()] == [NMS_OUTPUT_NAME]
    return ExportedModel("onnx", {".onnx": content}, *metadata, has_nms=has_nms)


def list_initializer_names(network: DetectionModel, layer: nn.Module) -> set[str]:
    """Return the names that the weight of `layer` may have in ONNX. A tied one has several."""
    return {
        INITIALIZER_PREFIX + name
        for name, parameter in network.named_parameters(remove_duplicate=False)
        if parameter is layer.weight
    }


def serialize_unfused_state(network: DetectionModel) -> str:
    """Return the value of UNFUSED_STATE_KEY: safetensors in base64."""
    fused_weight_names = {f"{name}.conv.weight" for name in _find_fusable_blocks(network)}
    state = network.state_dict()
    tensors = {name: tensor for name, tensor in state.items() if name not in fused_weight_names}
    return base64.b64encode(serialize_tensors(tensors)).decode()


def load_onnx_weights(path: Path, trust_code: CodeTrust = False) -> ModelBundle:
    """Recover the PyTorch model that an ONNX file was exported from.

    Raises:
        UserError: If the file is corrupt, lacks the unfused state, or names untrusted code.
    """
    onnx = import_optional_dependency("onnx", "onnx")
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except Exception as error:  # protobuf's DecodeError, among others
        raise _make_corrupt_file_error(path, error) from None
    properties = {entry.key: entry.value for entry in proto.metadata_props}
    metadata = parse_metadata(path, properties)
    if UNFUSED_STATE_KEY not in properties:
        raise UserError(
            f"{path}: the weights of an INT8 or timm export cannot be recovered. "
            "Give the model that it was exported from."
        )
    check_code_is_trusted(metadata.config, path, trust_code)
    initializers = {
        tensor.name: tensor for tensor in proto.graph.initializer if not tensor.external_data
    }
    try:
        network = build_model(metadata.config.model, len(metadata.classes))
        state = safetensors.torch.load(base64.b64decode(properties[UNFUSED_STATE_KEY]))
        for name, block in _find_fusable_blocks(network).items():
            # The graph has the weight of a tied block under only one of its names.
            if initializer := initializers.get(f"{INITIALIZER_PREFIX}{name}.conv.weight"):
                fused_weight = torch.tensor(onnx.numpy_helper.to_array(initializer)).float()
                weight = _unfuse_weight(fused_weight, state, f"{name}.norm", block.norm)
                for alias in list_initializer_names(network, block.conv):
                    state[alias.removeprefix(INITIALIZER_PREFIX)] = weight
        network.load_state_dict(state)
    except (KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise make_mismatch_error(path, error) from None
    return ModelBundle(network.eval(), *metadata)


def _unfuse_weight(weight: Tensor, state: dict[str, Tensor], norm_name: str, norm: Any) -> Tensor:
    """Divide a fused convolution `weight` by the scale of its BN layer."""
    std = (state[f"{norm_name}.running_var"] + norm.eps).sqrt()
    scale = state[f"{norm_name}.weight"] / std
    return (weight / scale.view(-1, 1, 1, 1)).nan_to_num(0, 0, 0)


def _find_fusable_blocks(network: DetectionModel) -> dict[str, ConvNormAct]:
    return {
        name: module
        for name, module in network.named_modules(remove_duplicate=False)
        if isinstance(module, ConvNormAct) and module.is_fusable
    }


def _make_corrupt_file_error(path: Path, error: Exception) -> UserError:
    _, _, cause = str(error).strip().rpartition(" : ")  # after onnxruntime's status code
    return UserError(f"{path}: corrupt, or not an ONNX file: {cause[:200].rstrip('.')}.")
