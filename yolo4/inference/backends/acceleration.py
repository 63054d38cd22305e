"""Resolves `inference.cuda_graphs=auto` while a detector runs, without pausing it."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from yolo4.config.schema import Config
from yolo4.device import get_inference_dtype
from yolo4.inference.backends.base import to_input
from yolo4.kernels.cuda_graphs import CudaGraphRunner
from yolo4.log import log_warning_once
from yolo4.models.detection_model import DetectionModel
from yolo4.models.factory import build_seeded_model
from yolo4.probe.measurement import Candidate, CandidateRun
from yolo4.probe.selection import Acceleration, RunLength, Selector
from yolo4.structures.head_outputs import HeadOutputs

Forward = Callable[[Tensor], HeadOutputs]  # from [B, H, W, 3] uint8 on the device, to logits
GRAPH_WARMUP_CALLS = 8  # a capture costs several batches, so only a frequent shape amortizes it
PROBE_CALL_COUNT = 3  # a warm-up, a capture and a replay


def list_accelerations(config: Config, device: torch.device) -> list[Acceleration]:
    """Return the accelerations of inference, with the reason if `device` cannot use them."""
    reason = "" if device.type == "cuda" else "the model runs on the CPU"
    return [
        Acceleration(
            "inference.cuda_graphs",
            config.inference.cuda_graphs,
            reason,
            expected_gain=0.5,
            expected_cost_seconds=10,
        )
    ]


def prepare_model(
    model: DetectionModel, device: torch.device, dtype: torch.dtype
) -> DetectionModel:
    """Return a channels-last copy of `model` with BN fused into its convolutions."""
    return model.fuse().to(device, dtype).to(memory_format=torch.channels_last)


@dataclass(frozen=True)
class InferenceWorkload:
    """The forward pass of the config's model, with seeded weights and random pixels."""

    config: Config
    class_count: int
    device: torch.device
    batch_size: int
    tolerances: ClassVar[Mapping[str, float]] = {"logits": 0.02}

    @property
    def cache_key(self) -> object:
        return {
            "model": self.config.model.model_dump(exclude={"head": {"anchors"}}),
            "shape": (self.batch_size, *self.config.data.input_size),
            "dtype": str(get_inference_dtype(self.config.inference.precision, self.device)),
        }

    def run(self, candidate: Candidate) -> CandidateRun:
        width, height = self.config.data.input_size
        shape = (PROBE_CALL_COUNT, self.batch_size, height, width, 3)
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(self.device)
        model = build_seeded_model(self.config, self.class_count).to(self.device)
        # With the initial BN statistics, the logits would hardly depend on the input.
        torch.optim.swa_utils.update_bn([to_input(inputs[:, 0])], model)
        dtype = get_inference_dtype(self.config.inference.precision, self.device)
        model = prepare_model(model, self.device, dtype)

        def run_eagerly(pixels: Tensor) -> HeadOutputs:
            return model(to_input(pixels, dtype))

        forward = CudaGraphRunner(run_eagerly, self.device) if candidate else run_eagerly
        logits = torch.stack([_flatten_outputs(forward(pixels)) for pixels in inputs])
        outputs = {"logits": logits.diff(dim=0).cpu()}  # differences cancel the large biases
        return CandidateRun(outputs, PROBE_CALL_COUNT, lambda: forward(inputs[0]))


def _flatten_outputs(outputs: HeadOutputs) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in outputs if tensor is not None]).float()


class AdaptiveForward:
    """Runs `forward` eagerly until a background probe has verified CUDA graphs for it.

    The number of future calls is unknown. It is assumed to equal the number so far, and the
    decision is made again each time that number doubles.
    """

    def __init__(self, forward: Forward, config: Config, class_count: int, device: torch.device):
        self._forward = forward
        self._config = config
        self._class_count = class_count
        self._device = device
        self._call_count = 0
        self._eager_seconds = 0.0
        self._next_decision_count: float = GRAPH_WARMUP_CALLS
        self._is_verified = False
        self._probe_thread: threading.Thread | None = None
        self._runner: Forward | None = None

    def __call__(self, pixels: Tensor) -> HeadOutputs:
        if self._is_verified:
            if self._runner is None:
                self._runner = CudaGraphRunner(self._forward, self._device, GRAPH_WARMUP_CALLS)
            try:
                return self._runner(pixels)
            except RuntimeError as error:  # such as running out of memory for the graph's pool
                log_warning_once(f"inference.cuda_graphs is off: {str(error).splitlines()[0]}")
                self._is_verified = False
                self._runner = None
                self._next_decision_count = math.inf
        start_time = time.perf_counter()
        outputs = self._forward(pixels)
        if self._call_count:  # the first call loads cuDNN
            self._eager_seconds += time.perf_counter() - start_time
        self._call_count += 1
        is_probing = self._probe_thread is not None and self._probe_thread.is_alive()
        if self._call_count >= self._next_decision_count and not is_probing:
            self._next_decision_count = 2 * self._call_count
            self._probe_thread = threading.Thread(
                target=self._run_probe, args=[len(pixels)], daemon=True
            )
            self._probe_thread.start()
        return outputs

    def _run_probe(self, batch_size: int) -> None:
        workload = InferenceWorkload(self._config, self._class_count, self._device, batch_size)
        run_length = RunLength(self._call_count, self._eager_seconds / self._call_count)
        accelerations = list_accelerations(self._config, self._device)
        self._is_verified = bool(Selector(workload, run_length).select(accelerations))
