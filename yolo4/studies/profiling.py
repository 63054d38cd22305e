"""Measures and estimates the costs of a variant: FLOPs, latency, memory and training time."""

import math
import statistics
import timeit

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from yolo4.config.loading import override_config
from yolo4.config.schema import Config
from yolo4.data.batches import BatchRequest, build_batch_dataset
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.images import read_image
from yolo4.data.transforms.albumentations import AlbumentationsAdapter
from yolo4.data.transforms.custom import CustomTransforms
from yolo4.device import choose_device, set_thread_count
from yolo4.inference.detector import Detector
from yolo4.losses.factory import build_loss
from yolo4.models.anchors import resolve_anchors
from yolo4.models.detection_model import DetectionModel
from yolo4.models.factory import build_seeded_model
from yolo4.serialization.bundle import ModelBundle
from yolo4.training.resolve import (
    resolve_schedule_settings,
    resolve_step_settings,
)
from yolo4.training.train_step import AccelerationOptions, build_train_step

MIN_PROBE_SIZE = 64  # pixels per side
# The memory of a training process on a CPU is linear in its parameters and activations.
BASE_MEMORY_BYTES = 8e8
BYTES_PER_PARAMETER = 40
BYTES_PER_ACTIVATION = 24
BYTES_PER_CACHED_PIXEL = 3
# Limits of the training steps that are timed. The first two apply only on a CPU.
MAX_TIMED_INPUT_SIZE = 256
MAX_TIMED_BATCH_SIZE = 4
MAX_TIMED_IMAGES = 16
WARMUP_STEPS, TIMED_STEPS = 2, 3
OVERHEAD_FACTOR = 1.08  # for validation and checkpoints


def count_gflops(model: DetectionModel, input_size: tuple[int, int]) -> float:
    """Return the GFLOPs of one forward pass on one image of `input_size` (width, height).

    A multiply-add in a convolution or a matrix product counts as two operations, as in Darknet.
    """
    with FlopCounterMode(display=False) as counter:
        _run_dummy_forward(model, input_size)
    return counter.get_total_flops() / 1e9


def measure_latency(model: ModelBundle, split: DatasetSplit) -> float:
    """Return the milliseconds from the pixels of the first image of `split` to its detections."""
    detector = Detector(model)
    image = read_image(split.images[0].path)
    repeat_count = 30 if choose_device(model.config.device).type == "cuda" else 10
    timings = timeit.repeat(lambda: detector.predict(image), number=1, repeat=repeat_count)
    return 1000 * min(timings)  # the minimum, because other runs share the machine


def select_distinct_configs(configs: list[Config]) -> list[Config]:
    """Return one config from each group of `configs` that differ only in their seed."""
    return list({config.model_dump_json(exclude={"seed"}): config for config in configs}.values())


def validate_configs(configs: list[Config], dataset: DetectionDataset) -> None:
    """Build the transforms, model and loss of each config, which the schema cannot check.

    Raises:
        UserError: A library rejects a setting, such as the name of a transform or a timm model.
    """
    for config in select_distinct_configs(configs):
        if config.augment.enabled and config.augment.albumentations:
            AlbumentationsAdapter(config.augment.albumentations, config.augment.min_visible)
        if config.augment.enabled:
            CustomTransforms(config.augment.transforms)
        model = _build_eval_model(config, dataset)
        _run_dummy_forward(model, _get_probe_size(config))
        build_loss(config.loss, model.head)


def estimate_memory_bytes(config: Config, dataset: DetectionDataset) -> float:
    """Estimate the peak memory of a process that trains `config` on a CPU."""
    model = _build_eval_model(config, dataset)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    probe_size = _get_probe_size(config)
    activations_per_pixel = _count_activations(model, probe_size) / math.prod(probe_size)
    image_pixels = math.prod(config.data.input_size)
    max_batch_pixels = image_pixels * config.train.batch * (1 + config.train.random_shapes) ** 2
    memory_bytes = (
        BASE_MEMORY_BYTES
        + BYTES_PER_PARAMETER * parameter_count
        + BYTES_PER_ACTIVATION * activations_per_pixel * max_batch_pixels
    )
    if config.data.cache in ("auto", "on"):
        image_count = len(dataset.get_split("train")) + len(dataset.get_split("val"))
        memory_bytes += BYTES_PER_CACHED_PIXEL * image_pixels * image_count
    return memory_bytes


def estimate_training_seconds(
    config: Config, dataset: DetectionDataset, device_name: str, thread_count: int
) -> float:
    """Estimate the duration of a run by timing a few steps, and scaling by the pixel count."""
    train_split = dataset.get_split("train")
    device = choose_device(device_name)
    schedule = resolve_schedule_settings(config, len(train_split))
    if math.isinf(schedule.step_count):
        return schedule.time_limit_seconds

    overrides: dict[str, object] = {
        "train.random_shapes": 0,
        "train.dynamic_batch": False,
        "data.cache": "on",
        "data.cache_directory": None,
    }
    if device.type == "cpu":
        overrides["data.size"] = [
            min(side, MAX_TIMED_INPUT_SIZE) for side in config.data.input_size
        ]
        overrides["train.batch"] = min(config.train.batch, MAX_TIMED_BATCH_SIZE)
    timed_config = resolve_anchors(override_config(config, overrides), train_split)
    timed_split = train_split.subset(range(min(len(train_split), MAX_TIMED_IMAGES)))
    batches = build_batch_dataset(timed_config, timed_split)
    model = build_seeded_model(timed_config, len(dataset.classes))
    train_step = build_train_step(
        timed_config, model, resolve_step_settings(timed_config, device), dataset.classes
    )
    uses_graphs = device.type == "cuda" and config.train.cuda_graphs == "on"
    train_step.accelerate(AccelerationOptions(cuda_graphs=uses_graphs))

    def run_step() -> None:
        train_step.run([batches.build_batch(BatchRequest(0))], 1, 0).tolist()

    with set_thread_count(thread_count):
        timings = timeit.repeat(run_step, number=1, repeat=WARMUP_STEPS + TIMED_STEPS)
    step_pixels = timed_config.train.batch * math.prod(timed_config.data.input_size)
    seconds_per_pixel = statistics.median(timings[WARMUP_STEPS:]) / step_pixels
    run_pixels = schedule.step_count * schedule.images_per_step * math.prod(config.data.input_size)
    return min(schedule.time_limit_seconds, OVERHEAD_FACTOR * seconds_per_pixel * run_pixels)


def _build_eval_model(config: Config, dataset: DetectionDataset) -> DetectionModel:
    config = resolve_anchors(config, dataset.get_split("train"))
    return build_seeded_model(config, len(dataset.classes)).eval()


def _get_probe_size(config: Config) -> tuple[int, int]:
    side = max(MIN_PROBE_SIZE, config.model.stride)
    return side, side


def _run_dummy_forward(model: DetectionModel, input_size: tuple[int, int]) -> None:
    width, height = input_size
    with torch.no_grad():
        model(next(model.parameters()).new_zeros(1, 3, height, width))


def _count_activations(model: DetectionModel, input_size: tuple[int, int]) -> int:
    """Count the output elements of all convolutions and linear layers, for one image."""
    counts: list[int] = []

    def record_output(_module: nn.Module, _inputs: object, output: Tensor) -> None:
        counts.append(output.numel())

    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(record_output) for layer in layers]
    _run_dummy_forward(model, input_size)
    for hook in hooks:
        hook.remove()
    return sum(counts)
