import shutil
from pathlib import Path

import pytest
import torch

import yolo4
from tests.helpers import train_small_model
from tests.training.helpers import have_equal_weights, read_metrics_log, read_weights
from yolo4.training.train_step import TrainStep


@pytest.mark.parametrize(
    "override", ["data.cache=off", "data.cache=disk", "data.workers=2", "train.validation_share=1"]
)
def test_performance_option_does_not_change_the_weights(baseline_run, synthetic_dataset, override):
    assert have_equal_weights(baseline_run, train_small_model(synthetic_dataset, None, override))


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "seed=1",
        "data.size=96x64",
        "train.accumulate=2",
        "train.batch=32",
        "train.optimizer=sgd",
        "train.optimizer=adamw",
        "train.lr=0.0001",
        "train.momentum=0",
        "train.weight_decay=0",
        "train.clip=0.01",
        "train.schedule=step",
        "train.warmup=0.5",
        "train.ema=0",
        "train.precision=fp16",
        "loss.box=mse",
        "loss.assign.top_k=2",
        "loss.assign.kind=size_ratio",
        "augment.enabled=off",
        "augment.closing=0.5",
    ],
)
def test_hyperparameter_changes_the_weights(baseline_run, synthetic_dataset, override):
    run = train_small_model(synthetic_dataset, None, override)
    assert not have_equal_weights(baseline_run, run)
    assert all(tensor.isfinite().all() for tensor in read_weights(run).values())


def test_time_limit_ends_the_run_with_a_validation(synthetic_dataset):
    run = train_small_model(synthetic_dataset, None, "train.epochs=1000000", "train.minutes=0.02")
    assert read_metrics_log(run)[-1]["AP"] == run.metrics["AP"]


def test_images_without_labels_are_background(synthetic_dataset):
    data = shutil.copytree(synthetic_dataset, Path("data"))
    for path in sorted((data / "train/labels").iterdir())[1:]:
        path.unlink()
    run = train_small_model(data, "run", "augment.mosaic=0")
    assert read_metrics_log(run)[-1]["step"] == 10


def test_divergence_stops_the_run(synthetic_dataset):
    with pytest.raises(yolo4.UserError, match="diverged"):
        train_small_model(synthetic_dataset, None, "train.lr=1e30")


def test_single_nonfinite_step_is_skipped_and_logged(synthetic_dataset, monkeypatch):
    run_step = TrainStep.run

    def run_with_nan(train_step, batches, step, *arguments):
        (batch,) = batches
        if step == 3:
            batch = batch._replace(color_matrices=batch.color_matrices * torch.nan)
        return run_step(train_step, [batch], step, *arguments)

    monkeypatch.setattr(TrainStep, "run", run_with_nan)
    run = train_small_model(synthetic_dataset, None)
    assert [record["skipped"] for record in read_metrics_log(run)] == [1]
    assert all(tensor.isfinite().all() for tensor in read_weights(run).values())
