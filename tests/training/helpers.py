"""What the tests of the training package share."""

import json
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import yolo4
from tests.helpers import FAST_OVERRIDES
from yolo4.models.factory import build_seeded_model
from yolo4.training.resolve import resolve_step_settings
from yolo4.training.train_step import build_train_step

CPU = torch.device("cpu")
CLASSES = ["disc", "square", "triangle"]  # of the synthetic data set


class RunAtStep(yolo4.Callback):
    """Calls `action` with the state after step number `step`, counted from 1."""

    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, state):
        if state.step == self.step:
            self.action(state)


def send_sigint(_state):
    signal.raise_signal(signal.SIGINT)


def abort_without_checkpoint(_state):
    raise KeyboardInterrupt


def train_with_callbacks(data, out, callbacks, *overrides, **arguments):
    overrides = [*FAST_OVERRIDES, *overrides]
    return yolo4.train(
        "small", data, out=out, overrides=overrides, callbacks=callbacks, **arguments
    )


def train_until_interrupted(data, out, step, *overrides, action=send_sigint, **arguments):
    with pytest.raises(KeyboardInterrupt):
        train_with_callbacks(data, out, [RunAtStep(step, action)], *overrides, **arguments)
    return Path(out)


def mark_slow(*values):
    """Return `values` as slow cases of `pytest.mark.parametrize`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def build_seeded_step(config, device=CPU):
    model = build_seeded_model(config, len(CLASSES))
    return build_train_step(config, model, resolve_step_settings(config, device), CLASSES)


def read_weights(run):
    return load_file(Path(run, "last.safetensors"))


def have_equal_weights(run, other_run):
    weights, other_weights = read_weights(run), read_weights(other_run)
    return all(torch.equal(tensor, other_weights[name]) for name, tensor in weights.items())


def read_metrics_log(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def read_logged_losses(run):
    return [(record["step"], record["loss_box"]) for record in read_metrics_log(run)]


def build_torchrun_command(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    return [*launcher, *map(str, arguments)]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
