"""Resolves the `auto` values of a training config, before the trainer is built.

Values that depend on the data or on pretrained weights are written into the config, and so into
config.yaml. The others stay `auto` there, and become typed settings at every start, so that a run
can resume on another machine.

Accelerations and `data.workers` are the exception: they are measured on the built training step.
"""

import math
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

import torch

from yolo4.config.loading import override_config
from yolo4.config.schema import Config, TrainConfig
from yolo4.data.dataset import DatasetSplit
from yolo4.data.multiscale import MultiScaleSchedule, resolve_start_size
from yolo4.device import get_training_dtype
from yolo4.log import log_info
from yolo4.models.anchors import resolve_anchors
from yolo4.models.detection_model import DetectionModel
from yolo4.optim.factory import OptimizerSettings
from yolo4.optim.schedule import ScheduleSettings
from yolo4.training.finetune import count_loaded_convolutions

DEFAULT_EPOCHS, MIN_DEFAULT_STEPS = 100, 1000
DEFAULT_LR = {"muon": 7e-3, "adamw": 2e-3, "sgd": 1e-2}  # a user's optimizer gets AdamW's
# A user's optimizer gets none: it may add the decay to the gradient, where it could dominate.
DEFAULT_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
# At Muon's learning rate, new output layers separate many classes too slowly.
DEFAULT_ADAMW_LR_MULTIPLIER = 3.0
FINETUNE_LR_FACTOR, FINETUNE_ADAMW_LR_MULTIPLIER = 0.3, 1
MAX_FROZEN_STRIDE = 4  # layers up to this stride are costly, and their features suit any data


class StepSettings(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    freeze: int | Literal["backbone"]  # an integer counts convolutions from the input
    optimizer: OptimizerSettings


class RunSettings(NamedTuple):
    step: StepSettings
    schedule: ScheduleSettings


def resolve_from_data(config: Config, split: DatasetSplit, device: torch.device) -> Config:
    """Return `config` with `model.head.anchors` and `train.start_size` fitted to `split`."""
    return resolve_start_size(resolve_anchors(config, split), split, device.type == "cpu")


def resolve_from_weights(
    config: Config, model: DetectionModel, loaded_layers: Collection[str]
) -> Config:
    """Return `config` with the fine-tuning values of `train.freeze` and `train.adamw_lr`.

    Args:
        loaded_layers: The layers of `model` that were copied from `train.weights`.
    """
    changes = {}
    if loaded_layers and config.train.freeze == "auto":
        count = count_loaded_convolutions(model, loaded_layers, MAX_FROZEN_STRIDE)
        changes["train.freeze"] = count
        if count:
            log_info(
                f"Keeping the first {count} convolution(s) frozen. To train them: train.freeze=off"
            )
    if (loaded_layers or config.model.backbone.pretrained) and config.train.adamw_lr == "auto":
        changes["train.adamw_lr"] = FINETUNE_ADAMW_LR_MULTIPLIER
    return override_config(config, changes) if changes else config


def resolve_run_settings(config: Config, image_count: int, device: torch.device) -> RunSettings:
    """Return the settings of a run on `image_count` training images."""
    return RunSettings(
        resolve_step_settings(config, device), resolve_schedule_settings(config, image_count)
    )


def resolve_step_settings(config: Config, device: torch.device) -> StepSettings:
    """Return the settings for `build_train_step`."""
    train = config.train
    return StepSettings(
        device=device,
        dtype=get_training_dtype(train.precision, device),
        freeze=0 if train.freeze == "auto" else train.freeze,
        optimizer=resolve_optimizer_settings(train),
    )


def resolve_optimizer_settings(config: TrainConfig) -> OptimizerSettings:
    """Return the settings for `build_optimizer`."""
    adamw_multiplier = DEFAULT_ADAMW_LR_MULTIPLIER if config.adamw_lr == "auto" else config.adamw_lr
    return OptimizerSettings(
        name=config.optimizer,
        peak_lr=_resolve_peak_lr(config),
        momentum=config.momentum,
        get_weight_decay=_resolve_weight_decay(config),
        backbone_lr_multiplier=config.backbone_lr,
        adamw_lr_multiplier=adamw_multiplier,
    )


def resolve_schedule_settings(config: Config, image_count: int) -> ScheduleSettings:
    """Return the settings for a `TrainingSchedule` over `image_count` training images."""
    train = config.train
    mean_batch_size = MultiScaleSchedule(config.data.input_size, train, config.seed).mean_batch_size
    images_per_step = mean_batch_size * train.accumulate
    step_count: float = math.inf
    if train.epochs != "auto":
        step_count = math.ceil(train.epochs * image_count / images_per_step)
    elif train.minutes is None:
        step_count = max(DEFAULT_EPOCHS * image_count // images_per_step, MIN_DEFAULT_STEPS)
    return ScheduleSettings(
        step_count=step_count,
        time_limit_seconds=math.inf if train.minutes is None else 60 * train.minutes,
        image_count=image_count,
        images_per_step=images_per_step,
        lr_decay=train.schedule,
        warmup_fraction=train.warmup,
    )


def _resolve_peak_lr(config: TrainConfig) -> float:
    if config.lr != "auto":
        return config.lr
    lr = DEFAULT_LR.get(config.optimizer, DEFAULT_LR["adamw"])
    return lr * FINETUNE_LR_FACTOR if config.weights else lr


def _resolve_weight_decay(config: TrainConfig) -> Callable[[int], float]:
    if config.weight_decay != "auto":
        weight_decay = config.weight_decay
    elif config.optimizer == "muon":  # short runs benefit from far more decay than long ones
        return lambda step: min(1, 20 / math.sqrt(step + 1))
    else:
        weight_decay = DEFAULT_WEIGHT_DECAY.get(config.optimizer, 0.0)
    return lambda step: weight_decay
