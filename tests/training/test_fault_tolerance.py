"""Killed processes, full disks and corrupt checkpoints."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import yolo4
from tests.helpers import FAST_OVERRIDES, build_cli_command, train_small_model, wait_until
from tests.training.helpers import (
    abort_without_checkpoint,
    have_equal_weights,
    mark_slow,
    read_logged_losses,
    read_metrics_log,
    train_until_interrupted,
    train_with_callbacks,
)
from yolo4 import api, file_io
from yolo4.optim import schedule
from yolo4.serialization.checkpoint import load_checkpoint
from yolo4.training import trainer, validation
from yolo4.training.train_step import TrainStep

OVERRIDES = ["train.epochs=5", "drop.dropout=on", "train.start_size=0.5", "data.size=96"]
pytestmark = pytest.mark.xdist_group("faults")


@pytest.fixture(scope="module")
def uninterrupted_run(synthetic_dataset, tmp_path_factory):
    return train_small_model(synthetic_dataset, tmp_path_factory.mktemp("run"), *OVERRIDES)


@pytest.fixture(scope="module")
def interrupted_run_template(synthetic_dataset, tmp_path_factory):
    return train_until_interrupted(
        synthetic_dataset, tmp_path_factory.mktemp("run"), 15, *OVERRIDES
    )


@pytest.fixture
def interrupted_run(interrupted_run_template):
    """A run directory with checkpoints at steps 10 and 15."""
    return shutil.copytree(interrupted_run_template, Path("run"))


def assert_resumed_run_equals(expected_run, run_directory, *overrides):
    run = yolo4.train(resume=run_directory, overrides=overrides)
    assert have_equal_weights(expected_run, run)
    assert read_logged_losses(run) == read_logged_losses(expected_run)


def train_until_killed(data, run_directory, delay_seconds):
    """Save at every step, so that most kills interrupt a write."""
    trainer.MAX_CHECKPOINT_TIME_FRACTION = 1e9
    trainer.MID_EPOCH_CHECKPOINT_SECONDS = 0

    class KillTimer(yolo4.Callback):
        def on_train_start(self, state):
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, delay_seconds)

    if run_directory.exists():
        yolo4.train(resume=run_directory, callbacks=[KillTimer()])
    else:
        train_with_callbacks(data, run_directory, [KillTimer()], *OVERRIDES, "data.cache=off")


@pytest.mark.slow
def test_twenty_kills_do_not_change_the_weights(uninterrupted_run, synthetic_dataset, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["yolo4.training.launch", __name__])
    rng = random.Random(0)
    for _ in range(20):
        arguments = (synthetic_dataset, tmp_path / "run", rng.uniform(0.01, 0.15))
        process = context.Process(target=train_until_killed, args=arguments)
        process.start()
        process.join()
        assert process.exitcode in (-signal.SIGKILL, 0)
    assert_resumed_run_equals(uninterrupted_run, shutil.move(tmp_path / "run", tmp_path / "moved"))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["on", "off"])
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_loader_workers_do_not_change_the_weights(
    uninterrupted_run, interrupted_run, start_method, cache
):
    multiprocessing.set_start_method(start_method, force=True)
    try:
        overrides = ["data.workers=2", f"data.cache={cache}"]
        assert_resumed_run_equals(uninterrupted_run, interrupted_run, *overrides)
    finally:
        multiprocessing.set_start_method(None, force=True)


@pytest.mark.parametrize("corruption", ["overwritten", *mark_slow("truncated", "deleted")])
def test_corrupt_checkpoint_falls_back_to_the_previous_one(
    uninterrupted_run, interrupted_run, corruption
):
    path = interrupted_run / "checkpoint.pt"
    match corruption:
        case "truncated":
            os.truncate(path, 999)
        case "overwritten":
            with path.open("r+b") as file:
                file.seek(path.stat().st_size // 2)
                file.write(b"\xff" * 300)
        case "deleted":
            path.unlink()
    assert load_checkpoint(interrupted_run)["step"] == 10
    assert_resumed_run_equals(uninterrupted_run, interrupted_run)


def test_full_disk_keeps_the_last_checkpoint(uninterrupted_run, interrupted_run, monkeypatch):
    def fail_on_checkpoint(descriptor):
        if "checkpoint" in Path(f"/proc/self/fd/{descriptor}").resolve().name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_checkpoint)
        with pytest.raises(yolo4.UserError, match=r"disk is full.*is safe"):
            yolo4.train(resume=interrupted_run)
    assert load_checkpoint(interrupted_run)["step"] == 15
    assert not list(interrupted_run.glob("*.partial"))
    assert_resumed_run_equals(uninterrupted_run, interrupted_run)


def test_loading_a_checkpoint_runs_no_code(interrupted_run, tmp_path):
    class MaliciousPickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for name in ("checkpoint.pt", "checkpoint.previous.pt"):
        torch.save({"yolo4_format": 2, "step": MaliciousPickle()}, interrupted_run / name)
    with pytest.raises(yolo4.UserError, match="the checkpoint is corrupt"):
        yolo4.train(resume=interrupted_run)
    assert not (tmp_path / "executed").exists()


@pytest.mark.slow
def test_time_limited_run_resumes_with_its_remaining_time(synthetic_dataset, monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    run_step = TrainStep.run

    def run_step_for_a_minute(*arguments):
        clock.seconds += 60
        return run_step(*arguments)

    monkeypatch.setattr(TrainStep, "run", run_step_for_a_minute)
    for module in (api, schedule, trainer, validation):
        monkeypatch.setattr(module, "time", clock)
    train_until_interrupted(synthetic_dataset, "run", 20, "train.epochs=auto", "train.minutes=30")
    clock.seconds += 24 * 3600
    record = read_metrics_log(yolo4.train(resume="run"))[-1]
    assert 28 <= record["seconds"] / 60 == record["step"] <= 30


@pytest.mark.slow
def test_second_trainer_is_locked_out_and_a_dead_worker_is_an_error(synthetic_dataset, monkeypatch):
    monkeypatch.setattr(file_io, "LOCK_TIMEOUT_SECONDS", 0)
    overrides = [*FAST_OVERRIDES, "train.epochs=100000", "data.workers=1", "train.compile=off"]
    command = build_cli_command(
        "train", "small", "--data", synthetic_dataset, "--out", "run", *overrides
    )
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(Path("run/checkpoint.pt").exists)
            with pytest.raises(yolo4.UserError, match="in use"):
                yolo4.train(resume="run")
            psutil.Process(process.pid).children()[-1].kill()
            _, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 1
    assert "loader process has died" in stderr and "Traceback" not in stderr


def test_run_without_a_checkpoint_restarts_from_step_0(uninterrupted_run, synthetic_dataset):
    run_directory = train_until_interrupted(
        synthetic_dataset, "run", 2, *OVERRIDES, action=abort_without_checkpoint
    )
    assert load_checkpoint(run_directory) is None
    assert_resumed_run_equals(uninterrupted_run, run_directory)
