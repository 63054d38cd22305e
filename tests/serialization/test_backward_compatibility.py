"""Every release must read the files in stored/. Never regenerate them: add new ones instead."""

import csv
import json
import shutil
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch

import yolo4
from tests.helpers import write_text
from yolo4.config.loading import load_config
from yolo4.serialization import checkpoint
from yolo4.serialization.safetensors_io import load_weights
from yolo4.studies.executors import LocalExecutor
from yolo4.studies.result_store import read_result
from yolo4.studies.worker import run_job

STORED = Path(__file__).parent / "stored"


def read_box_losses(run_directory):
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss_box"] for line in lines]


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def stored_studies(tmp_path):
    """A copy of the studies of release 0.3.0, whose data has no validation split.

    In ablation/, the baseline is finished and the run of `giou` has a checkpoint at 50%; runs.csv
    is that of the completed study. tuning/ is complete, and starts from the weights of run-1.
    """
    shutil.copytree(STORED / "run-1", tmp_path / "run-1")
    return shutil.copytree(STORED / "studies-0.3.0", tmp_path / "studies")


def run_stored_ablation(directory, **options):
    return yolo4.ablate(
        directory / "ablation.yaml", directory / "data", out=directory / "ablation", **options
    )


@pytest.mark.parametrize("file_name", ["run-1/last.safetensors", "weights-2.safetensors"])
def test_weights_of_each_format_reproduce_their_logits(file_name):
    model = load_weights(STORED / file_name)
    expected = json.loads((STORED / "run-1.json").read_text())
    with torch.no_grad():
        outputs = model.network(torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64))
    assert model.classes == ["disc", "square", "triangle"]
    boxes, objectness, classes, _ = outputs
    logits = torch.cat([boxes, objectness[..., None], classes], -1)
    np.testing.assert_allclose(logits[0, :3], expected["logits"], atol=1e-4)


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT_VERSION + 1))
def test_resumed_checkpoint_reproduces_its_losses(version, tmp_path):
    run_directory = shutil.copytree(STORED / f"run-{version}", tmp_path / "run")
    state = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    assert state["yolo4_format"] == version
    assert state["progress"] < 1
    yolo4.train(resume=run_directory)
    expected = json.loads((STORED / f"run-{version}.json").read_text())["losses"]
    assert read_box_losses(run_directory) == pytest.approx(expected, rel=0.02)


def test_resumed_run_keeps_the_built_in_values_of_added_keys(tmp_path):
    run_directory = shutil.copytree(STORED / "run-2", tmp_path / "run")
    yolo4.train(resume=run_directory, overrides=["data.workers=0"])  # rewrites config.yaml
    assert load_config(run_directory / "config.yaml").train.adamw_lr == 1


def test_format_2_resumes_although_its_label_hash_differs(tmp_path, capsys):
    """This happens with official VOC files, which its release read with an offset of one pixel."""
    run_directory = shutil.copytree(STORED / "run-2", tmp_path / "run")
    state = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    torch.save(state | {"data": "hash of other boxes"}, run_directory / "checkpoint.pt")
    assert yolo4.train(resume=run_directory).metrics["images"]
    assert "too old to tell" in capsys.readouterr().err


def test_format_1_run_result_is_read_completely():
    result = read_result(STORED / "result-1")
    assert (result.status, result.parameters, result.milestones) == ("trained", 752040, {0.3: 0.25})
    assert result.curve == [(1, 0.25), (2, 0.5)]
    assert result.scores["0123456789abcdef"].metrics["AP"] == 0.5


def test_newer_format_is_rejected(tmp_path):
    run_directory = shutil.copytree(STORED / "run-2", tmp_path / "run")
    torch.save({"yolo4_format": checkpoint.FORMAT_VERSION + 1}, run_directory / "checkpoint.pt")
    write_text(tmp_path / "result.json", '{"yolo4_format": 2}')
    message = r"has format \d; this release reads up to \d"
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.train(resume=run_directory)
    with pytest.raises(yolo4.UserError, match=message):
        read_result(tmp_path)


def test_study_keeps_its_run_keys(stored_studies, capsys):
    """If this fails after a config key was added or changed, record the key in migrations.py."""
    run_stored_ablation(stored_studies, dry_run=True)
    output = capsys.readouterr()
    assert "done  baseline, seed 0" in output.out
    assert "1 runs to train" in output.out
    assert "trained again" not in output.err


def test_interrupted_study_resumes_with_the_defaults_of_its_release(stored_studies, monkeypatch):
    def submit_in_process(_executor, job, _worker_index):  # a worker takes seconds to start
        future = Future()
        future.set_result(run_job(job, "cpu"))
        return future

    monkeypatch.setattr(LocalExecutor, "submit", submit_in_process)
    expected_rows = read_csv_rows(stored_studies / "ablation/runs.csv")
    ablation = run_stored_ablation(stored_studies, parallel=1)

    *finished_rows, resumed_row = read_csv_rows(stored_studies / "ablation/runs.csv")
    assert finished_rows == expected_rows[:-1]
    for key in ("run", "status", "parameters", "gflops"):
        assert resumed_row[key] == expected_rows[-1][key]
    run_directory = ablation.runs[-1].directory
    expected_losses = json.loads((stored_studies / "ablation.json").read_text())["losses"]
    assert read_box_losses(run_directory) == pytest.approx(expected_losses, rel=1e-3)
    assert not (run_directory / "batch0.jpg").exists()  # only a new run saves it
    config = load_config(run_directory / "config.yaml")
    assert (config.augment.rolling_pool, config.data.split_by) == (False, "name")


def test_explicit_value_of_an_added_key_creates_a_new_run(stored_studies, capsys):
    with (stored_studies / "ablation.yaml").open("a") as file:
        file.write("  pool: {augment.rolling_pool: on}\n")
    run_stored_ablation(stored_studies, dry_run=True)
    assert "2 runs to train" in capsys.readouterr().out


def test_study_warns_that_data_may_be_read_differently(stored_studies, capsys):
    for path in stored_studies.glob("data/labels/*.txt"):
        path.write_text("0 0.5 0.5 0.5 0.5\n")
    run_stored_ablation(stored_studies, dry_run=True)
    warnings = capsys.readouterr().err
    assert "none of the 2 run(s)" in warnings
    assert "VOC boxes are now 1-based" in warnings


def test_finished_search_is_reused(stored_studies):
    directory = stored_studies / "tuning"
    expected_table = (directory / "trials.csv").read_bytes()
    expected_files = set(directory.glob("runs/*/*"))
    yolo4.tune(stored_studies / "tuning.yaml", stored_studies / "data", out=directory)
    assert (directory / "trials.csv").read_bytes() == expected_table
    assert set(directory.glob("runs/*/*")) == expected_files
