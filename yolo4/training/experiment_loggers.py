"""The experiment trackers of `train.loggers`: TensorBoard, MLflow and Weights & Biases."""

import os
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from yolo4.config.loading import dump_config, flatten_mapping
from yolo4.config.schema import Config
from yolo4.errors import UserError, import_optional_dependency, summarize_error
from yolo4.file_io import read_text, write_atomically
from yolo4.log import log_warning

# For each optional tracker, the environment variable that turns its telemetry off.
TELEMETRY_ENVIRONMENT = {
    "mlflow": ("MLFLOW_DISABLE_TELEMETRY", "true"),
    "wandb": ("WANDB_ERROR_REPORTING", "false"),
}
# By default, wandb also uploads the console output, the Git state and a description of the machine.
WANDB_SETTINGS = {
    "console": "off",
    "disable_git": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class ExperimentLogger(Protocol):
    """Its constructor takes the run directory, the config and the number of completed steps."""

    def log_metrics(self, values: Mapping[str, float], step: int) -> None: ...

    def close(self, is_finished: bool) -> None:
        """End the session. `is_finished` is False after an interrupt or an error."""


class TensorBoardLogger:
    def __init__(self, run_directory: Path, config: Config, step: int):
        self._path = run_directory / f"events.out.tfevents.{time.time_ns()}"
        self._write_event(Event(file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)  # TensorBoard discards later steps
        self._write_event(Event(step=step + 1, session_log=restart))
        markdown_block = textwrap.indent(dump_config(config), "    ")
        self._write_event(Event(step=step + 1, summary=text_pb("config", markdown_block)))

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write_event(Event(step=step, summary=Summary(value=scalars)))

    def close(self, is_finished: bool) -> None:
        """Do nothing: the file is closed after each event."""

    def _write_event(self, event: Event) -> None:
        """Write synchronously: TensorBoard's writer thread would hang the run on a full disk."""
        event.wall_time = time.time()
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


class MlflowLogger:
    def __init__(self, run_directory: Path, config: Config, step: int):
        self._mlflow = mlflow = import_tracker("mlflow")
        id_path = run_directory / "mlflow_run_id.txt"
        is_nested = mlflow.active_run() is not None  # the caller has a run of its own
        with _translate_start_errors("mlflow"):
            self._run_id = _read_run_id(id_path)
            if self._run_id and self._has_run(self._run_id):
                mlflow.start_run(self._run_id, nested=is_nested)
                return
            run = mlflow.start_run(run_name=run_directory.resolve().name, nested=is_nested)
            self._run_id = run.info.run_id
            # Parameters are immutable, so a resumed run cannot log the keys that it changes.
            mlflow.log_params(dict(flatten_mapping(config.model_dump(mode="json"))))
        write_atomically(id_path, run.info.run_id.encode())

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        with self._warn_on_error(f"step {step}"):
            self._mlflow.log_metrics(dict(values), step, run_id=self._run_id)

    def close(self, is_finished: bool) -> None:
        with self._warn_on_error("the end of the run"):
            self._mlflow.end_run("FINISHED" if is_finished else "KILLED")

    def _has_run(self, run_id: str) -> bool:
        try:
            self._mlflow.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            log_warning(f"the MLflow tracking store has no run {run_id}, so a new one is started.")
            return False
        return True

    @contextmanager
    def _warn_on_error(self, subject: str) -> Iterator[None]:
        """An outage of the tracking store must not end the training."""
        try:
            yield
        except Exception as error:  # the errors of MLflow's stores share no base class
            log_warning(f"MLflow did not record {subject}: {summarize_error(error)}.")


class WandbLogger:
    def __init__(self, run_directory: Path, config: Config, step: int):
        wandb = import_tracker("wandb")
        id_path = run_directory / "wandb_run_id.txt"
        run_id = _read_run_id(id_path)
        with _translate_start_errors("wandb"):
            self._run = wandb.init(
                id=run_id,
                resume="allow" if run_id else None,
                name=os.environ.get("WANDB_NAME", run_directory.resolve().name),
                config=config.model_dump(mode="json"),
                allow_val_change=True,
                reinit="create_new" if wandb.run else None,  # the caller's own run stays open
                settings=WANDB_SETTINGS,
            )
        write_atomically(id_path, self._run.id.encode())

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


EXPERIMENT_LOGGERS: dict[str, Callable[[Path, Config, int], ExperimentLogger]] = {
    "tensorboard": TensorBoardLogger,
    "mlflow": MlflowLogger,
    "wandb": WandbLogger,
}


def check_loggers_are_installed(names: Iterable[str]) -> None:
    """Raise a UserError with the install command, if a logger in `names` lacks its extra."""
    for name in names:
        if name in TELEMETRY_ENVIRONMENT:
            import_tracker(name)


def import_tracker(name: str) -> Any:
    """Import `mlflow` or `wandb`, with telemetry off unless the environment turns it on."""
    os.environ.setdefault(*TELEMETRY_ENVIRONMENT[name])
    return import_optional_dependency(name, name)


def _read_run_id(path: Path) -> str | None:
    return read_text(path).strip() if path.exists() else None


@contextmanager
def _translate_start_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a tracker's errors share no base class
        raise UserError(
            f"train.loggers: {name} cannot start a run: {summarize_error(error)}. Fix its "
            "settings and resume, or resume with train.loggers=tensorboard."
        ) from None
