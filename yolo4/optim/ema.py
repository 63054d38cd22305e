"""The exponential moving average (EMA) of the weights, which is what a run validates and saves."""

import copy

import torch
from torch import Tensor

from yolo4.models.detection_model import DetectionModel


class ModelEma:
    """Its horizon is `horizon_fraction` of the steps so far, so it suits a run of any length."""

    def __init__(self, model: DetectionModel, horizon_fraction: float):
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.horizon_fraction = horizon_fraction
        self._sources, self._averages = _list_float_tensors(model), _list_float_tensors(self.model)

    def update(self, step: int) -> None:
        torch._foreach_lerp_(self._averages, self._sources, 1 / (1 + self.horizon_fraction * step))


def _list_float_tensors(model: DetectionModel) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
