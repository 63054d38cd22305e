import csv
import shutil

import numpy as np
import pytest

import yolo4
from tests.helpers import FAST_OVERRIDES, write_text
from yolo4.config.loading import load_config
from yolo4.studies.optuna_study import TrialScheduler
from yolo4.studies.result_store import EvaluationScore, RunKeyHasher, RunResult, write_result
from yolo4.studies.search_space import read_search_space
from yolo4.version import VERSION

RANGES_YAML = """
ranges:
  train.lr: {low: 1e-5, high: 3e-2, log: true}
  loss.assign.top_k: {low: 4, high: 12}
  loss.box: [ciou, giou]
"""


@pytest.fixture
def search_file(tmp_path):
    return write_text(tmp_path / "search.yaml", RANGES_YAML)


def build_scheduler(search_file, data, *overrides):
    search = read_search_space(search_file, data, overrides)
    return TrialScheduler(search, search_file.parent, RunKeyHasher("data hash", VERSION))


def run_fake_trials(scheduler):
    """Finish all trials with an AP that peaks at a learning rate of 0.001, and return the APs."""
    while not scheduler.is_finished:
        for job in scheduler.generate_jobs():
            lr = 1 if job.config.train.lr == "auto" else job.config.train.lr
            score = EvaluationScore({"AP": 1 / (1 + np.log10(lr / 1e-3).item() ** 2)}, 1)
            scores = dict.fromkeys(job.evaluation_configs, score)
            write_result(job.run_directory, RunResult("trained", scores=scores))
            scheduler.record_result(job)
    _, *trials = scheduler.records
    return [trial.ap for trial in trials]


@pytest.mark.slow
def test_search_prunes_resumes_and_never_reads_the_test_split(
    search_file, synthetic_dataset, tmp_path
):
    data = shutil.copytree(synthetic_dataset, tmp_path / "data")
    truncated_image = shutil.copytree(data / "val", data / "test") / "images/00000.jpg"
    truncated_image.write_bytes(truncated_image.read_bytes()[:1000])
    write_text(data / "data.yaml", (data / "data.yaml").read_text() + "test: test/images")
    directory = tmp_path / "out"

    def run_search(trial_count):
        overrides = [*FAST_OVERRIDES, "train.epochs=6", f"trials={trial_count}"]
        result = yolo4.tune(search_file, data, out=directory, overrides=overrides, parallel=1)
        return result, list(csv.DictReader((directory / "trials.csv").read_text().splitlines()))

    _, initial_rows = run_search(3)
    result, rows = run_search(9)
    assert rows[:4] == initial_rows
    assert len(rows) == len(list(directory.glob("runs/*"))) == 10
    assert {row["status"] for row in rows} == {"trained", "pruned"}
    assert result.ap == max(float(row["AP"]) for row in rows if row["AP"])
    assert result.base_ap == float(rows[0]["AP"])
    assert load_config(result).train.lr == result.values.get("train.lr", "auto")
    retrained = yolo4.train(result, out=tmp_path / "best")
    assert retrained.metrics["AP"] == pytest.approx(result.ap, abs=1e-6)


@pytest.mark.parametrize("sampler", ["tpe", "evolution"])
def test_sampler_improves_on_its_initial_trials(sampler, search_file, synthetic_dataset):
    scheduler = build_scheduler(search_file, synthetic_dataset, f"sampler={sampler}", "trials=40")
    aps = run_fake_trials(scheduler)
    assert np.mean(aps[-16:]) > np.mean(aps[:8]) + 0.1


def test_failed_and_interrupted_trials_rerun_with_the_same_values(search_file, synthetic_dataset):
    interrupted = build_scheduler(search_file, synthetic_dataset, "trials=3")
    jobs = list(interrupted.generate_jobs())
    write_result(jobs[1].run_directory, RunResult("failed"))
    interrupted.record_result(jobs[1])

    resumed = build_scheduler(search_file, synthetic_dataset, "trials=3")
    run_fake_trials(resumed)
    assert [(record.run_path, record.status) for record in resumed.records] == [
        (f"runs/{job.run_directory.name}", "trained") for job in jobs
    ]


def test_recipe_gets_the_default_ranges_except_overridden_keys(synthetic_dataset):
    search = read_search_space("small", synthetic_dataset, ["train.lr=0.01"])
    assert "augment.scale" in search.ranges
    assert "train.lr" not in search.ranges
    assert {config.train.lr for config in search.iterate_boundary_configs()} == {0.01}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("loss.assign.top_k", True),
        ("train.epochs", True),
        ("train.freeze", True),
        ("train.lr", False),
        ("loss.box_weight", False),
    ],
)
def test_integer_options_are_detected_from_the_schema(key, expected, synthetic_dataset, tmp_path):
    path = write_text(tmp_path / "search.yaml", f"ranges:\n  {key}: {{low: 1, high: 4}}")
    assert read_search_space(path, synthetic_dataset).ranges[key].is_integer == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ranges:\n  train.lr: {low: 1, high: 0.1}", "line 2: ranges: `low` must be less than"),
        ("ranges:\n  train.momentum: {low: 0.5, high: 1}", "line 2: train.momentum is 1.0"),
        ("ranges:\n  train.rl: [1, 2]", "line 2: unknown key train.rl"),
        ("ranges:\n  seed: [1, 2]", "line 2: seed is fixed"),
    ],
)
def test_invalid_range_is_rejected_before_training(text, message, synthetic_dataset, tmp_path):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.tune(write_text(tmp_path / "search.yaml", text), synthetic_dataset)
