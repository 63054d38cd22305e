"""Self-describing weights: safetensors files with the config and class names as metadata."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from yolo4.config.components import CodeTrust, check_code_is_trusted
from yolo4.errors import UserError
from yolo4.file_io import write_atomically
from yolo4.models.factory import build_model
from yolo4.serialization.bundle import (
    ModelBundle,
    build_metadata,
    make_mismatch_error,
    parse_metadata,
)

BEST_WEIGHTS_FILE = "best.safetensors"
LAST_WEIGHTS_FILE = "last.safetensors"


def serialize_tensors(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """Return the bytes of a safetensors file. A tied tensor is stored under each of its names."""
    stored_tensors = {}
    storage_addresses = set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in storage_addresses:  # safetensors rejects those
            tensor = tensor.clone()
        storage_addresses.add(tensor.untyped_storage().data_ptr())
        stored_tensors[name] = tensor
    return safetensors.torch.save(stored_tensors, metadata)


def save_weights(model: ModelBundle, path: Path, half: bool = False) -> None:
    """Write `model` atomically.

    Args:
        half: Store tensors with several dimensions in fp16. The others are small, and variances
            need float32's range.
    """
    tensors = model.network.state_dict()
    if half:
        for name, tensor in tensors.items():
            if tensor.ndim > 1 and tensor.is_floating_point():
                tensors[name] = tensor.half()
    write_atomically(path, serialize_tensors(tensors, build_metadata(model)))


def load_weights(path: Path, trust_code: CodeTrust = False) -> ModelBundle:
    """Return the model in `path`, on the CPU and in evaluation mode.

    Raises:
        UserError: If the file is corrupt, does not match its metadata, or names untrusted code.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = parse_metadata(path, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{path}: corrupt, or not a safetensors file: {error}.") from None
    check_code_is_trusted(metadata.config, path, trust_code)
    try:
        network = build_model(metadata.config.model, len(metadata.classes))
        network.load_state_dict(tensors)
    except (ValueError, RuntimeError) as error:
        raise make_mismatch_error(path, error) from None
    return ModelBundle(network.eval(), *metadata)
