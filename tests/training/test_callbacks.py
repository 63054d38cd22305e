import errno
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import yolo4
from tests.training.helpers import (
    RunAtStep,
    have_equal_weights,
    read_metrics_log,
    read_weights,
    train_until_interrupted,
    train_with_callbacks,
)
from yolo4.config.loading import load_config
from yolo4.serialization.checkpoint import load_checkpoint
from yolo4.training.trainer import Trainer


class HookRecorder(yolo4.Callback):
    """Records every call, and requests a stop in the call `stop_at`, a (hook, step) pair."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at
        self.calls = []
        self.states = []

    def record(self, hook, state):
        self.calls.append((hook, state.step))
        self.states.append(state)
        if (hook, state.step) == self.stop_at:
            state.request_stop()

    def on_train_start(self, state):
        self.record("start", state)

    def on_step_end(self, state):
        self.record("step", state)

    def on_validation_end(self, state):
        self.record("validation", state)

    def on_train_end(self, state):
        self.record("end", state)
        self.final_files = {path.name for path in state.run_directory.iterdir()}


def list_step_calls(first, last):
    return [("step", step) for step in range(first, last + 1)]


def test_hooks_observe_the_run_without_changing_it(synthetic_dataset, baseline_run):
    recorder = HookRecorder()
    run = train_with_callbacks(synthetic_dataset, "run", [yolo4.Callback(), recorder])
    assert have_equal_weights(baseline_run, run)
    assert recorder.calls == [
        ("start", 0),
        *list_step_calls(1, 10),
        ("validation", 10),
        ("end", 10),
    ]
    start, *step_states, validation, end = recorder.states
    (record,) = read_metrics_log(run)
    assert (start.losses, start.metrics, start.history) == ({}, {}, ())
    assert start.lr == step_states[0].lr < step_states[1].lr and end.lr == record["lr"]
    assert (step_states[4].epoch, step_states[4].progress) == (1, 0.5)
    for name in ("box", "objectness", "class"):
        mean_loss = sum(state.losses[name] for state in step_states) / 10
        assert mean_loss == pytest.approx(record[f"loss_{name}"], rel=1e-5)
    assert validation.metrics == run.metrics and validation.history == (record,)
    assert end.run_directory == run.folder and end.config == load_config("run/config.yaml")
    assert recorder.final_files >= {"last.safetensors", "checkpoint.pt", "curves.png"}
    name, saved_weights = "head.levels.0.predict.weight", read_weights(run)
    assert torch.equal(end.ema_model.get_parameter(name), saved_weights[name])
    assert end.model.training and not torch.equal(
        end.model.get_parameter(name), saved_weights[name]
    )


def test_losses_are_read_from_the_device_only_on_access(synthetic_dataset, monkeypatch):
    read_counts = []

    class HostReadCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            read_counts[-1] += operator is torch.ops.aten._local_scalar_dense.default
            return operator(*args, **kwargs or {})

    call_hook = Trainer._call_hook

    def call_hook_and_count(trainer, hook_name):
        if hook_name == "on_step_end":
            read_counts.append(0)
            with HostReadCounter():
                call_hook(trainer, hook_name)

    monkeypatch.setattr(Trainer, "_call_hook", call_hook_and_count)
    callback = RunAtStep(2, lambda state: state.losses)
    train_with_callbacks(synthetic_dataset, None, [callback], "train.epochs=1")
    assert read_counts == [0, 3, 0, 0, 0]


@pytest.mark.parametrize(
    ("stop_at", "last_step"), [(("start", 0), 1), (("step", 3), 3), (("validation", 10), 10)]
)
def test_stopped_run_ends_normally(synthetic_dataset, stop_at, last_step, capsys):
    recorder = HookRecorder(stop_at)
    overrides = ["train.epochs=100", "train.validation_share=1"]
    run = train_with_callbacks(synthetic_dataset, "run", [recorder], *overrides)
    assert recorder.calls == [
        ("start", 0),
        *list_step_calls(1, last_step),
        ("validation", last_step),
        ("end", last_step),
    ]
    (record,) = read_metrics_log(run)
    assert (record["step"], record["AP"]) == (last_step, run.metrics["AP"])
    assert recorder.final_files >= {"best.safetensors", "last.safetensors"}
    late_recorder = HookRecorder()
    assert yolo4.train(resume="run", callbacks=[late_recorder]) == run
    assert "already finished" in capsys.readouterr().out and not late_recorder.calls


def test_hooks_continue_from_the_step_of_a_resumed_run(synthetic_dataset):
    train_until_interrupted(synthetic_dataset, "run", 7)
    recorder = HookRecorder(stop_at=("step", 9))
    yolo4.train(resume="run", callbacks=[recorder])
    assert recorder.calls == [("start", 7), *list_step_calls(8, 9), ("validation", 9), ("end", 9)]


def test_exception_reaches_the_caller_and_keeps_the_checkpoint(synthetic_dataset, baseline_run):
    run_directory = train_until_interrupted(synthetic_dataset, "run", 7)
    # The trainer reports its own errors of the last two types as a UserError.
    for error in (ValueError(), OSError(errno.ENOSPC, "full"), torch.OutOfMemoryError()):

        def raise_error(_state, error=error):
            raise error

        recorder = HookRecorder()
        with pytest.raises(type(error)) as raised:
            yolo4.train(resume="run", callbacks=[RunAtStep(8, raise_error), recorder])
        assert raised.value is error and recorder.calls == [("start", 7)]
        assert load_checkpoint(run_directory)["step"] == 7
    assert have_equal_weights(baseline_run, yolo4.train(resume="run"))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (yolo4.Callback(), "expected a list"),
        ([yolo4.Callback(), HookRecorder], r"callbacks\[1\] is <class .*expected an instance"),
    ],
)
def test_invalid_callbacks_are_rejected(callbacks, message):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.train("demo", callbacks=callbacks)
    assert not any(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "step"), [("step", 3), ("validation", 10)])
def test_all_ranks_stop_when_rank_0_requests_it(synthetic_dataset, hook, step, capfd, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    recorder = HookRecorder(stop_at=(hook, step))
    overrides = ["device=cpu,cpu", "train.epochs=100", "train.validation_share=1"]
    run = train_with_callbacks(synthetic_dataset, "run", [recorder], *overrides)
    assert recorder.calls[-2:] == [("validation", step), ("end", step)]
    assert run.metrics["images"] == 4 and capfd.readouterr().err == ""
    assert len(list(Path("run").glob("events.*"))) == 1
