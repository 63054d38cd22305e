"""Resolves `train.cuda_graphs`, `train.kernels` and `train.compile` for a run."""

import math

import torch

from yolo4.config.field_types import is_import_path
from yolo4.config.schema import Config, TrainConfig
from yolo4.data.dataset import DetectionDataset
from yolo4.distributed.context import DistributedContext
from yolo4.errors import UserError
from yolo4.models.detection_model import DetectionModel
from yolo4.optim.schedule import TrainingSchedule
from yolo4.probe.environment import has_compiler_backend, has_triton
from yolo4.probe.selection import Acceleration, RunLength, Selector
from yolo4.training.train_step import AccelerationOptions, TrainStep
from yolo4.training.workload import TrainingWorkload, get_acceleration_options

# Rough eager rates of a model with a million parameters. They only decide whether to probe.
GPU_PIXELS_PER_SECOND, CPU_PIXELS_PER_THREAD_SECOND = 4e8, 4e6
GPU_LAUNCH_SECONDS = 0.02  # of the kernels of one forward and backward pass
MIN_CUDNN_BENCHMARK_SECONDS = 300
TRITON_REQUIREMENT = "a CUDA GPU, Triton and a C compiler"


def list_accelerations(config: TrainConfig, device: torch.device) -> list[Acceleration]:
    """Return them in the order in which they are probed, which is that of their cost."""
    is_cuda = device.type == "cuda"
    has_static_shapes = not config.random_shapes and config.start_size in ("auto", 1)
    graphs_reason = compile_reason = ""
    if not (is_cuda and has_static_shapes) or config.sync_bn:
        graphs_reason = "it needs a CUDA GPU, one input size and no train.sync_bn"
    elif is_import_path(config.optimizer):
        graphs_reason = "it needs a built-in train.optimizer"
    kernels_reason = "" if has_triton(device) else f"it needs {TRITON_REQUIREMENT}"
    if config.sync_bn:
        compile_reason = "train.sync_bn cannot be compiled"
    elif not has_compiler_backend(device):
        compile_reason = f"it needs {TRITON_REQUIREMENT if is_cuda else 'a C++ compiler'}"
    elif config.compile == "auto" and not has_static_shapes:
        compile_reason = "it compiles again for each input size"
    compile_gain, compile_seconds = (0.2, 150) if is_cuda else (0.1, 360)
    return [
        Acceleration(
            "train.cuda_graphs",
            config.cuda_graphs,
            graphs_reason,
            expected_gain=0.75,
            expected_cost_seconds=10,
        ),
        Acceleration(
            "train.kernels",
            config.kernels,
            kernels_reason,
            expected_gain=0.3,
            expected_cost_seconds=10,
        ),
        Acceleration(
            "train.compile",
            config.compile,
            compile_reason,
            expected_gain=compile_gain,
            expected_cost_seconds=compile_seconds,
            timeout_seconds=720,
        ),
    ]


def check_accelerations(config: TrainConfig, device: torch.device) -> None:
    if config.kernels == "on" and not has_triton(device):
        raise UserError(f"train.kernels=on needs {TRITON_REQUIREMENT}.")


def select_acceleration(
    config: Config, dataset: DetectionDataset, train_step: TrainStep, schedule: TrainingSchedule
) -> AccelerationOptions:
    """Probe what the rest of the run can amortize. Every rank must call it."""
    device, distributed = train_step.device, train_step.distributed
    run_length = RunLength(
        schedule.settings.step_count - schedule.step,
        _estimate_step_seconds(config, train_step.model, device, distributed),
        schedule.remaining_seconds,
    )
    batch_size = math.ceil(config.train.batch / distributed.world_size)
    workload = TrainingWorkload(
        config, dataset.get_split("train"), dataset.classes, device, batch_size
    )
    torch.cuda.empty_cache()  # the probe needs the memory that an earlier run has left cached
    selector = Selector(workload, run_length, distributed)
    options = get_acceleration_options(selector.select(list_accelerations(config.train, device)))
    run_seconds = run_length.step_count * run_length.estimated_step_seconds
    is_long = min(run_seconds, schedule.remaining_seconds) >= MIN_CUDNN_BENCHMARK_SECONDS
    return options._replace(cudnn_benchmark=device.type == "cuda" and is_long)


def _estimate_step_seconds(
    config: Config, model: DetectionModel, device: torch.device, distributed: DistributedContext
) -> float:
    """Across the shipped models, the time per pixel grows about as √parameters."""
    pixel_count = math.prod(config.data.input_size) * config.train.batch / distributed.world_size
    work = pixel_count * math.sqrt(sum(parameter.numel() for parameter in model.parameters()) / 1e6)
    if device.type == "cuda":
        return config.train.accumulate * max(GPU_LAUNCH_SECONDS, work / GPU_PIXELS_PER_SECOND)
    return config.train.accumulate * work / (CPU_PIXELS_PER_THREAD_SECOND * torch.get_num_threads())
