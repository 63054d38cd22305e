"""Backends that run a `DetectionModel` in PyTorch."""

import threading
from contextlib import nullcontext
from functools import lru_cache

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

from yolo4.device import DTYPES, get_inference_dtype
from yolo4.inference.backends.acceleration import (
    GRAPH_WARMUP_CALLS,
    AdaptiveForward,
    Forward,
    prepare_model,
)
from yolo4.inference.backends.base import InferenceBackend, to_input
from yolo4.inference.backends.onednn import can_prepack, prepack_weights
from yolo4.inference.backends.winograd import convert_to_winograd
from yolo4.inference.postprocess import BatchedDetections, apply_nms, select_candidates_from_logits
from yolo4.kernels.cuda_graphs import CudaGraphRunner
from yolo4.log import log_warning_once
from yolo4.models.detection_model import DetectionModel
from yolo4.serialization.bundle import ModelBundle
from yolo4.structures.head_outputs import HeadOutputs, Predictions

MAX_CACHED_GRIDS = 64


class EagerTorchBackend(InferenceBackend):
    """Runs a fused copy of the model with PyTorch's standard operators."""

    name = "torch"
    supported_dtypes = tuple(DTYPES.values())

    def __init__(self, model: ModelBundle, device: torch.device, dtype: torch.dtype | None):
        self.config = model.config
        self._model = model
        self._device = device
        self._dtype = dtype or get_inference_dtype("auto", device)
        self._get_grid = lru_cache(MAX_CACHED_GRIDS)(model.network.head.build_grid)
        self._network = self._build_network()

    @staticmethod
    def supports_device(device: torch.device) -> bool:
        return True

    def predict(self, images: Tensor) -> Predictions:
        grid = self._get_grid((images.shape[3], images.shape[2]), self._device)
        return grid.decode(self._network(images.to(self._device, self._dtype)))

    def _build_network(self) -> DetectionModel:
        return self._model.network.fuse().to(self._device, self._dtype)


class TorchBackend(EagerTorchBackend):
    """Adds the CPU optimization passes, CUDA graphs, and decoding of the candidates only."""

    def __init__(self, model: ModelBundle, device: torch.device, dtype: torch.dtype | None):
        super().__init__(model, device, dtype)
        # A CUDA graph writes every result to the same memory.
        self._lock = threading.Lock() if device.type == "cuda" else nullcontext()
        self._forward = self._build_forward()
        self._checks_overflow = dtype is None and self._dtype == torch.float16

    def detect(self, pixels: Tensor, min_score: float) -> BatchedDetections:
        grid = self._get_grid((pixels.shape[2], pixels.shape[1]), self._device)
        pixels = pixels.to(self._device)
        with self._lock:
            outputs = self._forward(pixels)
            if self._checks_overflow and not _are_finite(outputs):
                self._fall_back_to_float32()
                outputs = self._forward(pixels)
            candidates = select_candidates_from_logits(outputs, grid, min_score)
        return apply_nms(candidates, self.config.nms, min_score)

    def _fall_back_to_float32(self) -> None:
        log_warning_once("the model's activations overflow fp16, so it runs in fp32.")
        self._checks_overflow = False
        self._dtype = torch.float32
        self._network = self._build_network()
        self._forward = self._build_forward()

    def _build_network(self) -> DetectionModel:
        network = prepare_model(self._model.network, self._device, self._dtype)
        if self._device.type != "cpu":
            return network
        # Winograd is faster on AVX2 only: AVX-512's direct convolutions are twice as fast.
        if self._dtype == torch.float32 and get_cpu_capability() == "AVX2":
            network = convert_to_winograd(network)
        if can_prepack(self._dtype):
            network = prepack_weights(network)
        return network

    def _build_forward(self) -> Forward:
        network, dtype = self._network, self._dtype

        def run_eagerly(pixels: Tensor) -> HeadOutputs:
            return network(to_input(pixels, dtype))

        cuda_graphs = self.config.inference.cuda_graphs
        if self._device.type != "cuda" or cuda_graphs == "off":
            return run_eagerly
        if cuda_graphs == "on":
            return CudaGraphRunner(run_eagerly, self._device, GRAPH_WARMUP_CALLS)
        return AdaptiveForward(run_eagerly, self.config, len(self._model.classes), self._device)


def _are_finite(outputs: HeadOutputs) -> bool:
    sums = [tensor.sum(dtype=torch.float32) for tensor in outputs if tensor is not None]
    return bool(torch.stack(sums).isfinite().all())
