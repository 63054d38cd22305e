"""Compares one candidate with eager PyTorch, and times it."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

import msgspec
import torch
from torch import Tensor

from yolo4.device import synchronize_device

Candidate = tuple[str, ...]  # names of the enabled accelerations; empty for eager PyTorch
EAGER_CANDIDATE: Candidate = ()
TIMING_ROUNDS = 3
MIN_ROUND_SECONDS = 0.15


class CandidateRun(NamedTuple):
    """The outputs of a workload with one candidate."""

    outputs: dict[str, Tensor]  # on the CPU
    step_count: int  # steps that produced `outputs`
    run_step: Callable[[], object]  # one more step, for timing


class Workload(Protocol):
    """A picklable job that starts from the same state in every call of `run`."""

    @property
    def device(self) -> torch.device: ...

    @property
    def cache_key(self) -> object:
        """The JSON-serializable settings that a result depends on."""

    @property
    def tolerances(self) -> Mapping[str, float]:
        """The maximum relative L2 error of each output."""

    def run(self, candidate: Candidate) -> CandidateRun: ...


class ProbeResult(msgspec.Struct, frozen=True):
    """The result of one candidate. The timings are set only if `status` is ok."""

    status: Literal["ok", "mismatch", "error", "crash", "timeout"]
    message: str = ""
    relative_errors: dict[str, float] = {}
    step_seconds: float = 0.0
    startup_seconds: float = 0.0  # construction, compilation and capture


def measure_candidate(
    workload: Workload, candidate: Candidate, reference: dict[str, Tensor] | None
) -> tuple[ProbeResult, dict[str, Tensor]]:
    """Return the result and the outputs. `reference` is None for the eager candidate itself."""
    start_time = time.perf_counter()
    trial = workload.run(candidate)
    trial_seconds = time.perf_counter() - start_time
    errors = {
        name: compute_relative_error(trial.outputs[name], expected)
        for name, expected in (reference or {}).items()
    }
    mismatches = [
        f"{name} by {error:.2g} (tolerance {workload.tolerances[name]:g})"
        for name, error in errors.items()
        if error > workload.tolerances[name]
    ]
    if mismatches:
        message = f"it differs from eager PyTorch in {', '.join(mismatches)}"
        return ProbeResult("mismatch", message, errors), trial.outputs
    step_seconds = min(_time_round(trial, workload.device) for _ in range(TIMING_ROUNDS))
    startup_seconds = max(0, trial_seconds - trial.step_count * step_seconds)
    return ProbeResult("ok", "", errors, step_seconds, startup_seconds), trial.outputs


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, or the largest float32 if that is not finite."""
    actual, expected = actual.float(), expected.float()
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    return error if math.isfinite(error) else torch.finfo(torch.float32).max


def _time_round(trial: CandidateRun, device: torch.device) -> float:
    """Return seconds per step. It synchronizes only at the ends, so that steps overlap as usual."""
    synchronize_device(device)
    step_count = 0
    start_time = time.perf_counter()
    while not step_count or time.perf_counter() < start_time + MIN_ROUND_SECONDS:
        trial.run_step()
        step_count += 1
    synchronize_device(device)
    return (time.perf_counter() - start_time) / step_count
