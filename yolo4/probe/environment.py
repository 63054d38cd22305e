"""The hardware, versions and toolchain that decide whether an acceleration works."""

import os
import platform
import shutil
import subprocess
from functools import cache
from importlib import metadata
from importlib.util import find_spec

import torch

from yolo4.device import get_device_name
from yolo4.version import VERSION

MIN_TRITON_CAPABILITY = (7, 5)


@cache
def describe_environment(device: torch.device) -> dict[str, str]:
    """Return the device name and the versions that a probe result depends on."""
    description = {
        "yolo4": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": get_device_name(device),
    }
    if device.type == "cuda":
        description |= {
            "driver": _get_driver_version(),
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
            "triton": get_package_version("triton"),
        }
    return description


def get_package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def has_triton(device: torch.device) -> bool:
    """Return whether Triton can run on `device`. It needs a C compiler for kernel launchers."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY
        and find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    )


def has_compiler_backend(device: torch.device) -> bool:
    """Return whether the toolchain that torch.compile needs for `device` is installed."""
    if device.type == "cuda":
        return has_triton(device)
    return any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl")))


def _get_driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"
