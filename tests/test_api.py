import inspect
import logging
import logging.handlers
import platform
import re
import subprocess
import sys

import pytest

import yolo4
from tests.helpers import FAST_OVERRIDES, run_command, train_small_model
from yolo4.cli import app
from yolo4.log import log_warning_once, logger

API_FUNCTIONS = [
    function
    for _, function in inspect.getmembers(yolo4, inspect.isfunction)
    if function.__module__ == "yolo4.api"
]
HOST_PROCESS_SCRIPT = """
import ctypes, sys

def reject_mallopt(event, arguments):
    assert not (event == "ctypes.dlsym" and "mallopt" in arguments), "the allocator was changed"

sys.addaudithook(reject_mallopt)
import yolo4
assert "torch" not in sys.modules and yolo4.Callback and yolo4.TrainingState
yolo4.train("demo", overrides=sys.argv[1:])
assert "torch._dynamo" not in sys.modules, "a short run must not wait for the compiler's import"
assert not {"mlflow", "wandb"} & set(sys.modules)
print("Trained.", flush=True)
yolo4.set_malloc_thresholds()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_library_changes_the_allocator_only_on_request_and_imports_lazily():
    overrides = [*FAST_OVERRIDES, "data.generate=8", "train.epochs=1"]
    command = [sys.executable, "-c", HOST_PROCESS_SCRIPT, *overrides]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.endswith("Trained.\n"), process.stderr
    assert "the allocator was changed" in process.stderr


def test_command_sets_the_malloc_thresholds(monkeypatch):
    calls = []
    monkeypatch.setattr("yolo4.cli.set_malloc_thresholds", lambda: calls.append("called"))
    monkeypatch.setattr(logger, "propagate", True)  # the command changes it
    app(["options", "nms"], standalone_mode=False)
    assert calls == ["called"]


def test_each_message_reaches_logging_or_the_console_once(synthetic_dataset, monkeypatch, capsys):
    handler = logging.handlers.BufferingHandler(capacity=100)
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    overrides = ["train.epochs=1", "train.cuda_graphs=on"]  # which a CPU run warns about
    log_warning_once.cache_clear()
    train_small_model(synthetic_dataset, None, *overrides)
    assert capsys.readouterr() == ("", "")
    assert [
        (each.name, each.levelname, each.getMessage().split()[0]) for each in handler.buffer
    ] == [
        ("yolo4", "INFO", "20"),
        ("yolo4", "WARNING", "train.cuda_graphs"),
        ("yolo4", "INFO", "epoch"),
        ("yolo4", "INFO", "AP"),
    ]

    logging.root.handlers.clear()
    log_warning_once.cache_clear()
    train_small_model(synthetic_dataset, None, *overrides)
    stdout, stderr = capsys.readouterr()
    assert [line.split()[0] for line in stdout.splitlines()] == ["20", "epoch", "AP"]
    assert [line.split()[:2] for line in stderr.splitlines()] == [["note:", "train.cuda_graphs"]]


@pytest.mark.parametrize("function", API_FUNCTIONS)
def test_docstring_describes_every_argument(function):
    arguments, _, rest = inspect.getdoc(function).partition("\nReturns:\n")
    documented_names = re.findall(r"^    (\w+): ", arguments, re.MULTILINE)
    assert documented_names == list(inspect.signature(function).parameters)
    assert "\nRaises:\n" in rest


def test_repeated_option_is_rejected():
    process = run_command("train", "small", "--data", "a", "--data=b")
    assert process.returncode == 1
    assert process.stderr == "error: --data is given 2 times. Give it once.\n"
