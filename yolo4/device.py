"""Device and precision selection, and scoped changes to PyTorch's global state."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from yolo4.config.field_types import Precision
from yolo4.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    """Return the device for a value of the `device` option: auto, cpu, cuda, cuda:N or N.

    Raises:
        UserError: If `name` lists several devices, or a GPU that does not exist.
    """
    if "," in name:
        raise UserError(f"device={name}: this takes one device. Only training takes several.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = 0 if name in ("auto", "cuda") else int(name.removeprefix("cuda:"))
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        available = f"only {gpu_count} CUDA GPU(s), numbered from 0" if gpu_count else "no CUDA GPU"
        raise UserError(f"device={name}: PyTorch finds {available}. Use device=cpu or device=auto.")
    return torch.device("cuda", index)


def get_training_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the autocast dtype for `train.precision` on `device`."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        major_capability, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major_capability >= 8 else torch.float16
    # Without the instructions, bf16 is emulated and slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def get_inference_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype for `inference.precision` on `device`."""
    if precision != "auto":
        return DTYPES[precision]
    return torch.float16 if device.type == "cuda" else torch.float32


def enable_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return an autocast context for `dtype`, or a no-op context for float32."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def synchronize_device(device: torch.device) -> None:
    """Wait for the work queued on `device`. On a CPU, there is none."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model, or the CPU's architecture and instruction set."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


@contextmanager
def set_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """With `enabled`, cuDNN times its kernels for each new shape instead of using heuristics."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


@contextmanager
def set_thread_count(count: int) -> Iterator[None]:
    """Set PyTorch's intra-op thread count, and restore it on exit."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def fork_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the default generator of `device`, and restore its state on exit."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index or 0]
    previous_state = generator.get_state()
    generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        generator.set_state(previous_state)
