"""Selects the backend for a model. No other module distinguishes the two model types."""

import torch

from yolo4.device import DTYPES, choose_device
from yolo4.errors import UserError
from yolo4.inference.backends.base import InferenceBackend
from yolo4.inference.backends.onnx_runtime import OnnxRuntimeBackend
from yolo4.inference.backends.pytorch import EagerTorchBackend, TorchBackend
from yolo4.inference.backends.torch_export import TorchExportBackend
from yolo4.log import log_warning_once
from yolo4.serialization.bundle import ExportedModel, ModelBundle

CPU = torch.device("cpu")
# By `ExportedModel.format`.
EXPORTED_MODEL_BACKENDS: dict[str, type[InferenceBackend]] = {
    "onnx": OnnxRuntimeBackend,
    "pt2": TorchExportBackend,
}


def build_backend(model: ModelBundle | ExportedModel) -> InferenceBackend:
    """Return the fastest backend, with the `device` and `inference` settings of `model.config`.

    Raises:
        UserError: If the backend does not support the requested device or precision.
    """
    config = model.config
    backend_type = _select_backend_type(model, TorchBackend)
    device = choose_device(config.device)
    if not backend_type.supports_device(device):
        if config.device != "auto":
            raise UserError(
                f"device={config.device}: the {backend_type.name} backend does not support this "
                "device. Use device=auto."
            )
        device = CPU
    precision = config.inference.precision
    dtype = None if precision == "auto" else DTYPES[precision]
    if dtype is not None and dtype not in backend_type.supported_dtypes:
        raise UserError(
            f"inference.precision={precision}: the {backend_type.name} backend does not support "
            "it. Use inference.precision=auto, which is the precision of the export."
        )
    if config.inference.cuda_graphs == "on" and device.type == "cpu":
        log_warning_once("inference.cuda_graphs is not used: the model runs on the CPU.")
    return backend_type(model, device, dtype)


def build_reference_backend(
    model: ModelBundle | ExportedModel,
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float32,
) -> InferenceBackend:
    """Return a backend without optimization passes, for distillation and export verification.

    If it does not support `device` or `dtype`, it uses the CPU or its default dtype.
    """
    backend_type = _select_backend_type(model, EagerTorchBackend)
    return backend_type(
        model,
        device if backend_type.supports_device(device) else CPU,
        dtype if dtype in backend_type.supported_dtypes else None,
    )


def _select_backend_type(
    model: ModelBundle | ExportedModel, torch_backend_type: type[InferenceBackend]
) -> type[InferenceBackend]:
    if isinstance(model, ExportedModel):
        return EXPORTED_MODEL_BACKENDS[model.format]
    return torch_backend_type
