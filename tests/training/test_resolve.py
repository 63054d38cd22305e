import math

import pytest
import torch

from tests.helpers import load_config_with_anchors
from tests.training.helpers import CPU
from yolo4.config.loading import load_config
from yolo4.config.schema import TrainConfig
from yolo4.training.resolve import (
    resolve_from_weights,
    resolve_optimizer_settings,
    resolve_run_settings,
    resolve_schedule_settings,
)


@pytest.mark.parametrize(
    ("values", "peak_lr", "weight_decays"),
    [
        ({}, 0.007, [1, 0.2]),
        ({"weights": "model.safetensors"}, 0.0021, [1, 0.2]),
        ({"optimizer": "adamw"}, 0.002, [0.05, 0.05]),
        ({"optimizer": "sgd"}, 0.01, [5e-4, 5e-4]),
        ({"optimizer": "torch.optim:RMSprop"}, 0.002, [0, 0]),
        ({"weights": "model.safetensors", "lr": 0.1, "weight_decay": 0.3}, 0.1, [0.3, 0.3]),
    ],
)
def test_learning_rate_and_weight_decay(values, peak_lr, weight_decays):
    settings = resolve_optimizer_settings(TrainConfig(**values))
    assert settings.peak_lr == pytest.approx(peak_lr)
    assert [settings.get_weight_decay(step) for step in (0, 9999)] == pytest.approx(weight_decays)


@pytest.mark.parametrize(
    ("overrides", "image_count", "step_count", "time_limit_seconds"),
    [
        ("train.epochs=3", 100, 38, math.inf),
        ("train.epochs=4 train.accumulate=2", 100, 25, math.inf),
        ("train.epochs=3 train.minutes=60", 100, 38, 3600),
        ("train.minutes=2", 100, math.inf, 120),
        ("", 100, 1250, math.inf),
        ("", 10, 1000, math.inf),
    ],
)
def test_run_length(overrides, image_count, step_count, time_limit_seconds):
    config = load_config("small", ["train.batch=8", *overrides.split()])
    settings = resolve_schedule_settings(config, image_count)
    assert (settings.step_count, settings.time_limit_seconds) == (step_count, time_limit_seconds)


def test_run_settings_contain_no_auto():
    step, schedule = resolve_run_settings(load_config("small"), 100, CPU)
    assert "auto" not in (*step, *step.optimizer, *schedule)
    assert step.freeze == 0 and step.dtype in (torch.float32, torch.bfloat16)


def test_config_yaml_keeps_auto_where_it_does_not_depend_on_the_data(baseline_run):
    config = load_config(baseline_run.folder / "config.yaml")
    train = config.train
    assert {train.precision, train.lr, train.weight_decay, train.adamw_lr, train.freeze} == {"auto"}
    assert train.start_size == 1 and len(config.model.head.anchors) == 3


def test_pretrained_timm_backbone_defaults_adamw_lr_multiplier_to_one():
    config = load_config_with_anchors("model.backbone.kind=timm", "model.backbone.pretrained=true")
    train = resolve_from_weights(config, None, loaded_layers=()).train
    assert (train.adamw_lr, train.freeze) == (1, "auto")
