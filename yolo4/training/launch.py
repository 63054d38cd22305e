"""Starting, resuming and joining a run: everything around the loop."""

import errno
import io
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from yolo4.config.components import check_code_is_trusted, list_import_paths
from yolo4.config.loading import (
    dump_config,
    flatten_mapping,
    load_config,
    make_paths_absolute,
    override_config,
)
from yolo4.config.schema import Config
from yolo4.config.yaml_parser import read_yaml
from yolo4.data.dataset import DetectionDataset
from yolo4.data.load import open_training_dataset
from yolo4.data.user_dataset import UserData, write_user_data
from yolo4.data.workers import DataLoaderWorkerError
from yolo4.device import choose_device
from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.distributed.process_group import init_distributed
from yolo4.errors import UserError
from yolo4.evaluation.coco import Metrics
from yolo4.file_io import (
    StrPath,
    lock_directory,
    lock_outputs,
    resolve_output_directory,
    write_atomically,
)
from yolo4.log import log_info, log_warning, suppress_output
from yolo4.models.factory import build_seeded_model
from yolo4.reports.plots import save_curves
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.checkpoint import CHECKPOINT_FILE, load_checkpoint
from yolo4.serialization.migrations import ADDED_CONFIG_KEYS, State
from yolo4.training.callbacks import CallbackList
from yolo4.training.experiment_loggers import check_loggers_are_installed
from yolo4.training.finetune import load_matching_weights, load_pretrained_model
from yolo4.training.resolve import resolve_from_data, resolve_from_weights, resolve_run_settings
from yolo4.training.teacher import check_teacher_is_trusted
from yolo4.training.trainer import CURVES_FILE, Trainer

CONFIG_FILE = "config.yaml"
DATA_DIRECTORY = "data"  # in the run directory, for a generated or a map-style data set
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class TrainingResult:
    """A finished run. It is accepted as a path wherever a model is expected.

    Attributes:
        folder: The run directory.
        metrics: The COCO statistics of the final weights on the validation split, such as `AP`.
    """

    folder: Path
    metrics: Metrics

    def __fspath__(self) -> str:
        return str(self.folder)


def start_run(
    config: Config,
    source: ModelBundle | None,
    out: StrPath,
    start_time: float,
    callbacks: CallbackList,
    user_data: UserData | None = None,
) -> TrainingResult:
    """Train a new run in the directory `out`, as rank 0.

    Args:
        source: The model in `train.weights`.
        start_time: The time.monotonic() from which `train.minutes` counts.
        user_data: If given, it replaces `data.path`.
    """
    run_directory = resolve_output_directory(out)
    check_loggers_are_installed(config.train.loggers)
    with ExitStack() as stack:
        if user_data is not None:  # before other ranks start, whose wait for it could time out
            for name in config.device.split(","):
                choose_device(name)
            data_directory = stack.enter_context(_store_user_data(user_data, run_directory))
            config = override_config(config, {"data.path": data_directory})
        config = make_paths_absolute(config)
        distributed = stack.enter_context(init_distributed(config.device))
        distributed.select_device(config.device)  # reject a missing GPU before reading any data
        dataset = stack.enter_context(open_training_dataset(config.data))
        resolve_output_directory(run_directory, (), dataset.directories)
        trainer = build_trainer(config, dataset, source, run_directory, start_time, distributed)
        with lock_directory(run_directory):
            if (run_directory / CONFIG_FILE).exists():
                raise UserError(
                    f"Another run has just started in {run_directory}. Give another --out."
                )
            save_config(trainer)
            return _run_main_rank(trainer, callbacks)


def resume_run(
    run_directory: Path,
    changes: dict[str, Any],
    start_time: float,
    callbacks: CallbackList,
    trust_code: bool,
) -> TrainingResult:
    """Continue a run as rank 0, with the config values in `changes`. A finished one is returned."""
    if not (run_directory / CONFIG_FILE).is_file():
        raise UserError(
            f"{run_directory} is not a run directory: it has no {CONFIG_FILE}. If a run was "
            "stopped before it wrote one, rerun its first command."
        )
    if changes.get("data.cache", "disk") != "disk":
        changes = {"data.cache_directory": None} | changes
    config = make_paths_absolute(
        override_config(_load_stored_config(run_directory / CONFIG_FILE), changes)
    )
    check_code_is_trusted(config, run_directory, trust_code)
    check_teacher_is_trusted(config.loss, trust_code)
    with init_distributed(config.device) as distributed, lock_directory(run_directory):
        state = load_checkpoint(run_directory)
        if state and state["progress"] >= 1:
            log_info(f"{run_directory} is already finished, with AP {state['metrics']['AP']:.3f}.")
            if not (run_directory / CURVES_FILE).exists():
                save_curves(state["history"], run_directory / CURVES_FILE)
            return distributed.broadcast_object(TrainingResult(run_directory, state["metrics"]))
        if not state and (run_directory / CURVES_FILE).exists():
            raise UserError(
                f"{run_directory} is already finished, and its {CHECKPOINT_FILE} is missing."
            )
        check_loggers_are_installed(config.train.loggers)
        with open_training_dataset(config.data) as dataset:
            trainer = build_resumed_trainer(
                config, dataset, state, run_directory, start_time, distributed, trust_code
            )
            if changes:
                save_config(trainer)
            return _run_main_rank(trainer, callbacks)


def run_worker_rank() -> TrainingResult:
    """Run a rank other than 0. It receives the config and the state, and saves nothing."""
    with (
        init_distributed() as distributed,
        tempfile.TemporaryDirectory() as temporary_directory,
        suppress_output(),
    ):
        message: Any = distributed.broadcast_object(None)
        if isinstance(message, TrainingResult):
            return message
        run_directory, config, serialized_state = message
        start_time = time.monotonic()
        state = torch.load(io.BytesIO(serialized_state), map_location="cpu", weights_only=True)
        with open_training_dataset(config.data) as dataset:
            trainer = build_resumed_trainer(
                config, dataset, state, Path(temporary_directory), start_time, distributed
            )
            run_trainer(trainer)
        return TrainingResult(run_directory, trainer.metrics)


def build_trainer(
    config: Config,
    dataset: DetectionDataset,
    source: ModelBundle | None,
    run_directory: Path,
    start_time: float,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Trainer:
    """Return the trainer of a new run. `source` is the model in `train.weights`."""
    train_split = dataset.get_split("train")
    device = distributed.select_device(config.device)
    config = resolve_from_data(config, train_split, device)
    has_timm_weights = config.model.backbone.pretrained and not source
    model = build_seeded_model(config, len(dataset.classes), has_timm_weights)
    loaded_layers: set[str] = set()
    if source:
        loaded_layers = load_matching_weights(source, model, config, dataset.classes)
    elif has_timm_weights:
        log_info(
            f"Loaded timm's weights for {config.model.backbone.name}. The neck and head are new."
        )
    config = resolve_from_weights(config, model, loaded_layers)
    settings = resolve_run_settings(config, len(train_split), device)
    pretraining_images = (source and source.trained_images) or b""
    return Trainer(
        config, settings, dataset, model, run_directory, start_time, distributed, pretraining_images
    )


def build_resumed_trainer(
    config: Config,
    dataset: DetectionDataset,
    state: State | None,
    run_directory: Path,
    start_time: float,
    distributed: DistributedContext = SINGLE_PROCESS,
    trust_code: bool = False,
) -> Trainer:
    """Return the trainer at the checkpoint `state`, or without one at the start of the run."""
    if not state:
        log_warning(f"{run_directory} has no checkpoint yet, so it starts from the beginning.")
        return build_trainer(
            config,
            dataset,
            load_pretrained_model(config, trust_code),
            run_directory,
            start_time,
            distributed,
        )
    if set(dataset.classes) <= set(state["classes"]):
        dataset = dataset.with_classes(state["classes"])
    model = build_seeded_model(config, len(dataset.classes))
    trained_images = bytes.fromhex(state["trained_images"])
    device = distributed.select_device(config.device)
    settings = resolve_run_settings(config, len(dataset.get_split("train")), device)
    trainer = Trainer(
        config, settings, dataset, model, run_directory, start_time, distributed, trained_images
    )
    trainer.load_state_dict(state)
    return trainer


def save_config(trainer: Trainer) -> None:
    """Write config.yaml. Data inside the run directory gets a relative path, and moves with it."""
    config, run_directory = trainer.config, trainer.run_directory.resolve()
    if config.data.path and Path(config.data.path).is_relative_to(run_directory):
        relative_path = Path(config.data.path).relative_to(run_directory)
        config = override_config(config, {"data.path": relative_path})
    write_atomically(run_directory / CONFIG_FILE, dump_config(config).encode())


def run_trainer(
    trainer: Trainer, after_step: Callable[[], None] = lambda: None, resume_advice: str = ""
) -> None:
    """Run `trainer`, and report exhausted memory, a full disk or a dead loader as a UserError.

    Args:
        after_step: Called after each step, and after any validation that follows that step.
        resume_advice: How to resume after an error, if not with --resume.
    """
    run_directory = trainer.run_directory
    advice = f"The last checkpoint is safe: {resume_advice or trainer.resume_command}"
    try:
        trainer.run(after_step)
    except Exception as error:
        if trainer.callbacks.has_raised:
            raise
        if isinstance(error, torch.OutOfMemoryError):
            message = "The GPU is out of memory. Lower inference.batch or data.size."
        elif isinstance(error, DataLoaderWorkerError):
            message = f"{error} {advice}, with data.workers=0."
        elif isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            message = f"{run_directory}: the disk is full ({error.strerror}). {advice}"
        else:
            raise
        raise UserError(message) from None


@contextmanager
def _store_user_data(user_data: UserData, run_directory: Path) -> Iterator[Path]:
    """Yield the directory of the converted data. It is removed if the run never starts."""
    data_directory = run_directory / DATA_DIRECTORY
    with lock_outputs(run_directory, [DATA_DIRECTORY]):
        try:
            write_user_data(user_data, data_directory)
            yield data_directory
        finally:
            if not (run_directory / CONFIG_FILE).exists():
                shutil.rmtree(data_directory, ignore_errors=True)


def _load_stored_config(path: Path) -> Config:
    """A run writes every key, so a missing one is newer than the run and must not change it."""
    stored_values = dict(flatten_mapping(read_yaml(path).value))
    return load_config(
        path, {key: old for key, old in ADDED_CONFIG_KEYS.items() if key not in stored_values}
    )


def _run_main_rank(trainer: Trainer, callbacks: CallbackList) -> TrainingResult:
    run_directory, dataset, config = trainer.run_directory, trainer.dataset, trainer.config
    if trainer.distributed.world_size > 1:
        buffer = io.BytesIO()
        torch.save(trainer.state_dict(), buffer)
        trainer.distributed.broadcast_object((run_directory, config, buffer.getvalue()))
    sample_path = dataset.get_split("val").images[0].path
    if not config.data.path:  # generated data is saved, so that the user can try the model on it
        shutil.copytree(dataset.source, run_directory / DATA_DIRECTORY, dirs_exist_ok=True)
        sample_path = run_directory / DATA_DIRECTORY / sample_path.relative_to(dataset.source)
    trainer.callbacks = callbacks
    run_trainer(trainer)
    _log_summary(trainer, sample_path)
    return TrainingResult(run_directory, trainer.metrics)


def _log_summary(trainer: Trainer, sample_path: Path) -> None:
    """Log the final AP, and a command to try next."""
    run_directory, dataset, metrics = trainer.run_directory, trainer.dataset, trainer.metrics
    best = f" (best {trainer.best_ap:.3f})" if trainer.best_ap > metrics["AP"] + 5e-4 else ""
    command: list[object] = ["predict", run_directory, sample_path]
    if "test" in dataset.splits or dataset.source.suffix.lower() == ".zip":
        split = "test" if "test" in dataset.splits else "val"
        command = ["eval", run_directory, "--data", dataset.source, "--split", split]
    if list_import_paths(trainer.config.model):
        command.append("--trust-code")
    log_info(
        f"AP {metrics['AP']:.3f}{best}, AP50 {metrics['AP50']:.3f} "
        f"on {len(dataset.get_split('val'))} validation images, "
        f"in {trainer.schedule.elapsed_seconds:.0f} s. "
        f"Next: yolo4 {shlex.join(map(str, command))}"
    )
