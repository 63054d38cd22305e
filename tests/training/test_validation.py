import time
from types import SimpleNamespace

import pytest

import yolo4
from tests.helpers import load_config_with_anchors, train_small_model
from tests.training.helpers import read_metrics_log, train_until_interrupted
from yolo4.optim.schedule import TrainingSchedule
from yolo4.serialization.checkpoint import load_checkpoint
from yolo4.training.resolve import resolve_schedule_settings
from yolo4.training.validation import Validator, count_validations_since_best

# 20 steps, with a record after every 10. The first is at a reduced size.
PROGRESSIVE_OVERRIDES = ["data.size=128", "train.start_size=0.25", "train.batch=2"]
# Without early stopping, only the last step would be validated.
EARLY_STOPPING_OVERRIDES = ["train.epochs=100", "train.validation_share=0", "train.batch=2"]


def test_progressive_resizing_validates_at_the_current_size(
    synthetic_dataset, set_validation_scores
):
    input_widths = set_validation_scores(0.9, 0.8, 0.2, 0.1)
    overrides = ["train.epochs=4", "train.validation_share=1", "train.early_stopping=1"]
    run = train_small_model(
        synthetic_dataset, None, *PROGRESSIVE_OVERRIDES, "data.size=160", *overrides
    )
    assert input_widths == [64, 128, 160, 160]
    assert [record.get("size") for record in read_metrics_log(run)] == [64, 128, None, None]
    assert load_checkpoint(run.folder)["best_ap"] == 0.2  # the higher ones were at other sizes


def test_weights_saved_during_progressive_resizing_have_the_current_size(synthetic_dataset):
    train_until_interrupted(synthetic_dataset, "run", 10, *PROGRESSIVE_OVERRIDES)
    assert yolo4.load("run").config.data.input_size == (96, 96)  # 128 × (0.25 + 0.75 × 0.5 / 0.8)
    assert yolo4.load(yolo4.train(resume="run")).config.data.input_size == (128, 128)


def test_final_validation_scores_every_image_after_the_time_limit(synthetic_dataset):
    run = train_small_model(synthetic_dataset, None, "train.minutes=1e-6", "inference.batch=1")
    assert run.metrics["images"] == len(list((synthetic_dataset / "val/images").iterdir()))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([], 0),
        ([{"AP": 0.1}, {"AP": 0.2}], 0),
        ([{"AP": 0.2}, {"AP": 0.2}, {"AP": 0.1}], 2),
        ([{"AP": 0.2}, {"lr": 0.1}, {"AP": 0.1}], 1),
        ([{"AP": 0.9, "size": 64}, {"AP": 0.1, "size": 96}, {"AP": 0.1}], 0),
    ],
)
def test_only_full_size_validations_count_since_the_best(history, expected):
    assert count_validations_since_best(history) == expected


def test_early_stopping_survives_a_resume_and_finishes_the_run(
    synthetic_dataset, set_validation_scores, capsys
):
    set_validation_scores(0.2, 0.3, 0.3, 0.1)
    overrides = [*EARLY_STOPPING_OVERRIDES, "train.early_stopping=2"]
    train_until_interrupted(synthetic_dataset, "run", 31, *overrides)
    run = yolo4.train(resume="run")
    assert [(record["step"], record["AP"]) for record in read_metrics_log(run)] == [
        (10, 0.2),
        (20, 0.3),
        (30, 0.3),
        (40, 0.1),
    ]
    stdout = capsys.readouterr().out
    assert "Early stopping: no higher AP in 2" in stdout and "AP 0.100 (best 0.300)" in stdout
    assert yolo4.train(resume="run").metrics == run.metrics
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "expected"),
    [("seed=0", True), ("train.minutes=1", False), ("train.start_size=0.5", False)],
)
def test_early_stopping_forces_only_useful_validations(override, expected):
    config = load_config_with_anchors("train.early_stopping=on", override)
    schedule = TrainingSchedule(resolve_schedule_settings(config, 100), time.monotonic())
    images = SimpleNamespace(input_size=config.data.input_size)
    validator = Validator(images, SimpleNamespace(config=config), schedule)
    validator._measured_seconds = 40  # one pass fits into a minute, and two do not
    assert validator.should_validate() == expected
