"""Every tracker writes to local files only."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolo4
from tests.helpers import FAST_OVERRIDES, load_config_with_anchors, train_small_model
from tests.training.helpers import (
    abort_without_checkpoint,
    read_metrics_log,
    train_until_interrupted,
)
from yolo4.data.load import load_training_dataset
from yolo4.distributed.context import DistributedContext
from yolo4.training import trainer
from yolo4.training.experiment_loggers import MlflowLogger, import_tracker
from yolo4.training.launch import build_trainer

# Records after steps 10 and 15.
OVERRIDES = ["train.epochs=3", "train.validation_share=1"]


@pytest.fixture(autouse=True)
def _isolate_trackers(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "WANDB_"))}
    environment |= {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",  # creating an SQLite store takes seconds
        "MLFLOW_EXPERIMENT_NAME": "shapes",
        "WANDB_MODE": "offline",
        "WANDB_PROJECT": "shapes",
        "WANDB_CONFIG_DIR": str(tmp_path),
        "WANDB_DATA_DIR": str(tmp_path),
    }
    with mock.patch.dict(os.environ, environment, clear=True):
        yield
        if sys.modules.get("wandb"):
            sys.modules["wandb"].teardown()  # ends its service process


def read_logged_values(run, key):
    return [(record["step"], pytest.approx(record[key])) for record in read_metrics_log(run)]


def read_wandb_records(path):
    """Parse the LevelDB-style log of an offline run. It must fit in one 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = header_size = 7
    while offset < len(content):
        _checksum, length, _record_type = struct.unpack_from("<IHB", content, offset)
        offset += header_size + length
        yield Record.FromString(content[offset - length : offset])


def test_tensorboard_gets_the_config_and_each_record_once(synthetic_dataset, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "_is_checkpoint_due", lambda *_: False)
    train_until_interrupted(
        synthetic_dataset, "run", 11, *OVERRIDES, action=abort_without_checkpoint
    )
    run = yolo4.train(resume="run")
    events = EventAccumulator("run").Reload()
    for tag, key in (("val/AP", "AP"), ("train/loss_box", "loss_box"), ("train/lr", "lr")):
        actual = [(event.step, event.value) for event in events.Scalars(tag)]
        assert actual == read_logged_values(run, key)
    assert b"epochs: 3" in events.Tensors("config")[-1].tensor_proto.string_val[0]


def test_no_logger_writes_only_metrics_jsonl(synthetic_dataset):
    run = train_small_model(synthetic_dataset, None, "train.loggers=[]", "train.epochs=1")
    assert len(read_metrics_log(run)) == 1 and not list(run.folder.glob("events.*"))


def test_only_rank_0_logs(synthetic_dataset):
    config = load_config_with_anchors(*FAST_OVERRIDES, "train.loggers=[tensorboard,mlflow,wandb]")
    dataset = load_training_dataset(synthetic_dataset, config.data)
    build_trainer(config, dataset, None, Path(), 0, DistributedContext(rank=1)).run()
    assert {path.suffix for path in Path().iterdir()} == {".jpg", ".jsonl", ".png"}


def test_resumed_run_continues_its_mlflow_run(synthetic_dataset):
    train_until_interrupted(synthetic_dataset, "run", 11, *OVERRIDES, "train.loggers=mlflow")
    client = import_tracker("mlflow").MlflowClient()
    experiment_id = client.get_experiment_by_name("shapes").experiment_id
    assert [run.info.status for run in client.search_runs([experiment_id])] == ["KILLED"]

    run = yolo4.train(resume=shutil.move("run", "moved"), overrides=["data.cache=off"])
    (mlflow_run,) = client.search_runs([experiment_id])
    assert (mlflow_run.info.run_name, mlflow_run.info.status) == ("run", "FINISHED")
    assert mlflow_run.data.params["train.epochs"] == "3"
    for tag, key in (("val/AP", "AP"), ("train/loss_box", "loss_box")):
        history = client.get_metric_history(mlflow_run.info.run_id, tag)
        assert [(metric.step, metric.value) for metric in history] == read_logged_values(run, key)


def test_mlflow_run_is_nested_and_replaces_a_missing_one(capsys):
    mlflow = import_tracker("mlflow")
    Path("mlflow_run_id.txt").write_text("0" * 32)
    with mlflow.start_run() as parent_run:
        MlflowLogger(Path(), load_config_with_anchors(), 0).close(is_finished=True)
        assert mlflow.active_run() is parent_run
    run_id = Path("mlflow_run_id.txt").read_text()
    assert mlflow.get_parent_run(run_id).info.run_id == parent_run.info.run_id
    assert "so a new one is started" in capsys.readouterr().err


def test_mlflow_failure_is_an_error_at_the_start_and_a_warning_later(tmp_path, capsys):
    config = load_config_with_anchors()
    logger = MlflowLogger(Path(), config, 0)
    shutil.rmtree(tmp_path / "mlruns")
    logger.log_metrics({"val/AP": 0.5}, 10)
    logger.close(is_finished=True)
    assert "MLflow did not record step 10" in capsys.readouterr().err
    os.environ["MLFLOW_TRACKING_URI"] = "unsupported:store"
    with pytest.raises(yolo4.UserError, match=r"train\.loggers: mlflow cannot start a run"):
        MlflowLogger(Path(), config, 0)


@pytest.mark.slow
def test_mlflow_default_store_works_with_telemetry_off():
    script = """
import sys, yolo4
run = yolo4.train("demo", overrides=sys.argv[1:])
import mlflow
assert mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get()
assert mlflow.telemetry.get_telemetry_client() is None
assert mlflow.last_active_run().data.metrics["val/AP"] == run.metrics["AP"]
"""
    del os.environ["MLFLOW_TRACKING_URI"], os.environ["MLFLOW_ALLOW_FILE_STORE"]
    overrides = [*FAST_OVERRIDES, "data.generate=10", "train.loggers=mlflow"]
    subprocess.run([sys.executable, "-c", script, *overrides], check=True)
    assert Path("mlflow.db").is_file()


def test_resumed_run_continues_its_wandb_run(synthetic_dataset):
    os.environ["WANDB_DIR"] = "first"
    train_until_interrupted(synthetic_dataset, "run", 11, *OVERRIDES, "train.loggers=wandb")
    wandb = import_tracker("wandb")
    wandb.teardown()  # a new process would read the environment again
    os.environ["WANDB_DIR"] = "second"
    run = yolo4.train(resume="run")
    assert not wandb.env.error_reporting_enabled()

    paths = sorted(Path().glob("*/wandb/offline-run-*/*.wandb"))
    records = [record for path in paths for record in read_wandb_records(path)]
    sessions = [record.run for record in records if record.HasField("run")]
    assert len(paths) == 2
    assert {(each.run_id, each.project, each.display_name) for each in sessions} == {
        (Path("run/wandb_run_id.txt").read_text(), "shapes", "run")
    }
    config = {item.key: json.loads(item.value_json) for item in sessions[0].config.update}
    assert config["train"]["epochs"] == 3
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    for tag, key in (("val/AP", "AP"), ("train/loss_box", "loss_box")):
        actual = [
            (record.history.step.num, float(item.value_json))
            for record in records
            for item in record.history.item
            if tag in (item.key, *item.nested_key)
        ]
        assert actual == read_logged_values(run, key)


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_missing_extra_is_reported_before_anything_is_written(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(yolo4.UserError, match=rf"pip install .*\[{name}\]"):
        yolo4.train("demo", overrides=[f"train.loggers={name}"])
    assert not any(Path().iterdir())
