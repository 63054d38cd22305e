import shutil
from pathlib import Path

import pytest

import yolo4
from tests.helpers import train_small_model
from tests.training.helpers import (
    abort_without_checkpoint,
    have_equal_weights,
    read_logged_losses,
    read_metrics_log,
    send_sigint,
    train_until_interrupted,
)
from yolo4.config.loading import dump_config, load_config, override_config

RESUME_OVERRIDES = ["train.epochs=5", "augment.noise=0.1"]


def test_demo_reaches_high_ap_and_writes_every_file(trained_run):
    assert trained_run.metrics["AP50"] >= 0.8
    assert {path.name for path in trained_run.folder.iterdir()} >= {
        "config.yaml",
        "best.safetensors",
        "last.safetensors",
        "checkpoint.pt",
        "metrics.jsonl",
        "curves.png",
        "batch0.jpg",
    }
    assert read_metrics_log(trained_run)[-1]["AP"] == trained_run.metrics["AP"]


def test_evaluate_reproduces_the_final_validation_ap(trained_run):
    metrics = yolo4.evaluate(trained_run.folder / "last.safetensors", trained_run.folder / "data")
    assert metrics["AP"] == pytest.approx(trained_run.metrics["AP"], abs=1e-4)


def test_stored_config_reproduces_the_run(baseline_run):
    assert have_equal_weights(baseline_run, yolo4.train(baseline_run.folder / "config.yaml"))


@pytest.fixture(scope="module")
def uninterrupted_run(synthetic_dataset, tmp_path_factory):
    return train_small_model(synthetic_dataset, tmp_path_factory.mktemp("run"), *RESUME_OVERRIDES)


@pytest.mark.parametrize(
    ("step", "action"),
    [
        (14, send_sigint),
        pytest.param(4, abort_without_checkpoint, marks=pytest.mark.slow),
        pytest.param(24, abort_without_checkpoint, marks=pytest.mark.slow),
    ],
)
def test_resumed_run_equals_an_uninterrupted_one(
    synthetic_dataset, uninterrupted_run, step, action
):
    train_until_interrupted(synthetic_dataset, "run", step, *RESUME_OVERRIDES, action=action)
    resumed_run = yolo4.train(resume="run")
    assert have_equal_weights(uninterrupted_run, resumed_run)
    assert read_logged_losses(uninterrupted_run) == read_logged_losses(resumed_run)


@pytest.mark.slow
def test_run_with_every_random_technique_resumes_exactly(synthetic_dataset):
    overrides = [
        *(f"drop.{key}=on" for key in ("dropout", "dropconnect", "dropblock", "droppath")),
        *(f"loss.{key}=on" for key in ("focal", "ohem", "label_smoothing")),
        *(f"train.{key}=on" for key in ("cmbn", "dynamic_batch", "adversarial")),
        "train.accumulate=2",
        "train.random_shapes=1",
        "train.epochs=20",
        "train.batch=2",
        "model.head.uncertainty=kl",
        "augment.albumentations=Perspective",
    ]
    expected_run = train_small_model(synthetic_dataset, None, *overrides)
    train_until_interrupted(synthetic_dataset, "run", 14, *overrides)
    assert have_equal_weights(expected_run, yolo4.train(resume="run"))


def test_finished_run_is_not_modified(baseline_run, synthetic_dataset, capsys):
    def read_files():
        return {path: path.read_bytes() for path in baseline_run.folder.iterdir()}

    expected_files = read_files()
    assert yolo4.train(resume=baseline_run.folder).metrics == baseline_run.metrics
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(yolo4.UserError, match="already exists"):
        train_small_model(synthetic_dataset, baseline_run.folder)
    assert read_files() == expected_files


def test_misread_values_are_rejected_but_a_stored_run_resumes(synthetic_dataset):
    overrides = ["train.backbone_lr=1e-4", "train.adamw_lr=0.001", "train.ema=0.9999"]
    for override in overrides:
        with pytest.raises(yolo4.UserError, match="looks like a"):
            train_small_model(synthetic_dataset, None, override)
    train_until_interrupted(synthetic_dataset, "run", 9)
    path = Path("run/config.yaml")
    path.write_text(dump_config(override_config(load_config(path), overrides)))
    assert read_metrics_log(yolo4.train(resume="run"))[-1]["step"] == 10


@pytest.mark.parametrize("overrides", [[], ["data.cache=off", "data.workers=1"]])
def test_corrupt_image_is_a_user_error_with_its_path(synthetic_dataset, overrides):
    image_path = shutil.copytree(synthetic_dataset, Path("data")) / "train/images/00007.jpg"
    image_path.write_bytes(image_path.read_bytes()[:1000])
    with pytest.raises(yolo4.UserError, match=r"^\S*00007.jpg: the image is corrupt"):
        train_small_model("data", "run", *overrides)


def test_unlabeled_data_is_rejected_before_anything_is_written(synthetic_dataset):
    shutil.copytree(synthetic_dataset, "data", ignore=shutil.ignore_patterns("labels"))
    with pytest.raises(yolo4.UserError, match=r"no labell?ed objects"):
        train_small_model("data", "run")
    assert not Path("run").exists()


def test_run_directory_inside_the_data_is_rejected(synthetic_dataset):
    with pytest.raises(yolo4.UserError, match="inside the data"):
        train_small_model(synthetic_dataset, synthetic_dataset / "run")
