"""The interface of inference backends."""

from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from yolo4.config.schema import Config
from yolo4.inference.postprocess import BatchedDetections, apply_nms, select_candidates
from yolo4.structures.head_outputs import Predictions


class InferenceBackend(Protocol):
    """Runs one model on batches whose height and width are multiples of the model's stride.

    A backend subclasses this, implements the constructor and `predict`, and has an entry in
    `factory.EXPORTED_MODEL_BACKENDS`.

    Attributes:
        name: The runtime's name, for error messages.
        supported_dtypes: Those that a caller may request. Empty if the file fixes the precision.
        config: The model's config.
    """

    name: ClassVar[str]
    supported_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()
    config: Config

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype | None):
        """Prepare `model` for a supported `device` and `dtype`. None selects the default dtype."""

    @staticmethod
    def supports_device(device: torch.device) -> bool:
        return device.type == "cpu"

    def predict(self, images: Tensor) -> Predictions:
        """Return float32 predictions, without a score threshold, on the backend's device.

        Args:
            images: [B, 3, H, W] RGB in 0..1, of any floating-point dtype and on any device.
        """

    def detect(self, pixels: Tensor, min_score: float) -> BatchedDetections:
        """Return the detections above `min_score` after NMS, with boxes in input pixels.

        Args:
            pixels: [B, H, W, 3] uint8 RGB on the CPU.
        """
        candidates = select_candidates(self.predict(to_input(pixels)), min_score)
        return apply_nms(candidates, self.config.nms, min_score)


def to_input(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert [B, H, W, 3] uint8 `pixels` to [B, 3, H, W] images in 0..1."""
    return pixels.permute(0, 3, 1, 2).to(dtype).div_(255)
