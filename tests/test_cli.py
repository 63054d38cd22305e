import gc
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    FAST_OVERRIDES,
    build_cli_command,
    evaluate_with_pycocotools,
    run_command,
    write_image,
)
from yolo4 import cli
from yolo4.evaluation.coco import STATISTICS


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture
def run_cli(request, monkeypatch, capsys):
    """A faster `run_command` that calls `cli.main` in this process, unless parametrized."""
    if getattr(request, "param", None) == "subprocess":
        return run_command
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)

    def run_in_process(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["yolo4", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        exit_code = exit_info.value.code
        if isinstance(exit_code, str):  # as the interpreter handles it
            print(exit_code, file=sys.stderr)
            exit_code = 1
        return subprocess.CompletedProcess(arguments, exit_code, *capsys.readouterr())

    return run_in_process


def test_train_prints_the_ap_and_a_working_predict_command(run_cli, synthetic_dataset):
    result = run_cli("train", "small", "--data", synthetic_dataset, *FAST_OVERRIDES)
    last_line = result.stdout.splitlines()[-1]
    assert last_line.startswith("AP ")
    result = run_cli(*shlex.split(last_line.partition("Next: yolo4 ")[2]))
    assert result.returncode == 0 and "runs/predict" in result.stdout


def test_eval_score_and_pycocotools_agree(run_cli, trained_run, tmp_path):
    data = trained_run.folder / "data"
    result = run_cli("eval", trained_run.folder, "--data", data, "--out", tmp_path)
    metrics = read_json(tmp_path / "metrics.json")
    assert f"{metrics['AP']:.3f}" in result.stdout
    coco_files = [tmp_path / "labels.json", tmp_path / "detections.json"]
    expected = evaluate_with_pycocotools(*coco_files).stats
    assert [metrics[key] for key in STATISTICS] == pytest.approx(expected, abs=1e-9)
    run_cli("score", *coco_files, "--out", tmp_path / "score")
    for row in metrics["per_class"].values():
        del row["AP50_voc"]  # only eval computes it
    assert read_json(tmp_path / "score/metrics.json").items() <= metrics.items()


@pytest.mark.slow
def test_eval_preserves_coco_image_and_category_ids(run_cli, reference_data, tmp_path):
    data = reference_data / "data/coco"
    run_cli("train", "small", "--data", data, "--out", tmp_path / "run", *FAST_OVERRIDES)
    # This dataset has only `val`, and eval omits its training images unless the split is `all`.
    arguments = ["--data", data, "--split", "all", "--out", tmp_path, "nms.score=0"]
    run_cli("eval", tmp_path / "run", *arguments)
    labels_path = data / "annotations/instances_val2017.json"
    labels = read_json(labels_path)
    file_names = {row["id"]: row["file_name"] for row in labels["images"]}
    class_names = {row["id"]: row["name"] for row in labels["categories"]}
    detections = read_json(tmp_path / "detections.json")
    assert {row["image_id"]: row["file_name"] for row in detections} == file_names
    assert all(class_names[row["category_id"]] == row["category_name"] for row in detections)
    expected = evaluate_with_pycocotools(labels_path, tmp_path / "detections.json").stats
    metrics = read_json(tmp_path / "metrics.json")
    assert [metrics[key] for key in STATISTICS] == pytest.approx(expected, abs=1e-9)


def test_predict_accepts_overrides_after_its_sources(run_cli, trained_run, tmp_path):
    images = trained_run.folder / "data/val/images"
    run_cli("predict", trained_run.folder, images, "--out", tmp_path, "nms.max_detections=1")
    file_names = [row["file_name"] for row in read_json(tmp_path / "detections.json")]
    assert file_names == sorted(path.name for path in images.iterdir())
    assert all((tmp_path / name).is_file() for name in file_names)


@pytest.mark.parametrize(
    "run_cli", ["in_process", pytest.param("subprocess", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train small train.epoch=3", "Did you mean train.epochs?"),
        ("train small nms.iou=2", "nms.iou is '2'"),
        ("train small", "--data"),
        ("train small --data gone", "gone: no such data set"),
        ("train demo epochs", "expected key=value"),
        ("train --resume .", "not a run directory"),
        ("train demo data.generate=20 --out /dev/null/run", "/dev/null/run"),
        ("eval gone --data .", "gone: no such file"),
        ("eval gone --data . model.width=2", "cannot be set for a trained model"),
        ("score a.json b.json", "a.json: No such file"),
        ("options trian", "Did you mean train?"),
        (f"train demo device=cuda:{torch.cuda.device_count()}", "CUDA GPU"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_code_1(run_cli, arguments, message):
    result = run_cli(*arguments.split())
    assert result.returncode == 1
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("arguments", ["eval", "eval model", "predict model", "export model"])
def test_missing_argument_is_a_usage_error(run_cli, arguments):
    result = run_cli(*arguments.split())
    assert result.returncode == 2
    assert "Error: Missing" in result.stderr


@pytest.mark.parametrize(
    "arguments", ["--help", "options", "train small sed=1", "eval a --data b sed=1"]
)
def test_help_and_config_errors_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "yolo4", *arguments.split()]
    import_log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "yolo4.cli" in import_log and "torch" not in import_log


def test_scoring_imports_neither_pydantic_nor_torch():
    script = "import sys, yolo4.cli, yolo4.evaluation.coco; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "msgspec" in modules and not {"pydantic", "torch"} & modules


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_signal_to_the_process_group_saves_a_checkpoint(synthetic_dataset, signal_number):
    overrides = [*FAST_OVERRIDES, "train.epochs=999", "data.workers=2"]
    command = build_cli_command("train", "small", "--data", synthetic_dataset, *overrides)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        next(line for line in process.stdout if line.startswith("epoch"))
        os.killpg(process.pid, signal_number)
        output, _ = process.communicate()
    assert "To resume: yolo4 train --resume" in output and "Traceback" not in output
    assert Path("runs/small/checkpoint.pt").is_file()


@pytest.mark.slow
def test_file_name_outside_the_stdout_encoding_does_not_fail(trained_run, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert run_command("predict", trained_run.folder, write_image(Path("猫.jpg"))).returncode == 0
