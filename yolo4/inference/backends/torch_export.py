"""The backend for `torch.export` programs."""

import io

import torch
from torch import Tensor

from yolo4.errors import UserError, summarize_error
from yolo4.inference.backends.base import InferenceBackend
from yolo4.serialization.bundle import ExportedModel
from yolo4.structures.head_outputs import Predictions


class TorchExportBackend(InferenceBackend):
    """Loading a .pt2 file can run code, so only an export uses this, on the file that it wrote."""

    name = "torch.export"

    def __init__(self, model: ExportedModel, device: torch.device, dtype: torch.dtype | None):
        self.config = model.config
        self._device = device
        try:
            self._module = torch.export.load(io.BytesIO(model.contents[".pt2"])).module()
        except Exception as error:  # the deserializer's errors share no base class
            raise UserError(f"PyTorch cannot load the program: {summarize_error(error)}.") from None

    def predict(self, images: Tensor) -> Predictions:
        return Predictions(*self._module(images.to(self._device, torch.float32)))
