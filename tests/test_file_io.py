from pathlib import Path

import pytest
from typer.testing import CliRunner

from yolo4 import api, cli
from yolo4.errors import UserError
from yolo4.file_io import lock_outputs, reserve_directory


def test_concurrent_commands_get_different_default_directories(monkeypatch):
    directories = []

    def evaluate(*_arguments, out, **_options):
        directories.append(out)
        if len(directories) == 1:
            CliRunner().invoke(cli.app, ["eval", "model", "--data", "data"])
        raise UserError("stop")

    monkeypatch.setattr(api, "evaluate", evaluate)
    CliRunner().invoke(cli.app, ["eval", "model", "--data", "data"])
    assert directories == [Path("runs/eval"), Path("runs/eval-2")]
    assert not Path("runs").exists()


def test_reserved_directory_with_results_is_kept():
    for _ in range(2):
        with reserve_directory(None, "score") as directory:
            (directory / "metrics.json").touch()
    assert sorted(path.parent.name for path in Path("runs").glob("*/*")) == ["score", "score-2"]


def test_lock_outputs_is_exclusive_and_removes_its_lock_file():
    directory = Path("a/b")
    with lock_outputs(directory, ["x", "y"]):
        with pytest.raises(UserError, match="being written"), lock_outputs(directory, ["y"]):
            pass
        with lock_outputs(directory, ["z"]):
            (directory / "z").touch()
    with pytest.raises(UserError, match="already exists"), lock_outputs(directory, ["z"]):
        pass
    assert list(directory.iterdir()) == [directory / "z"]
