"""The training loop."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path

import torch

from yolo4.config.components import list_import_paths
from yolo4.config.schema import Config
from yolo4.data.batches import BatchRequest, build_batch_dataset
from yolo4.data.dataset import DetectionDataset
from yolo4.data.disk_cache import check_cache_directory, verify_images_once
from yolo4.data.holdout import (
    compute_fingerprints,
    exclude_images,
    pack_fingerprints,
    unpack_fingerprints,
)
from yolo4.data.image_cache import ImageCache
from yolo4.data.loader import can_render_on_gpu, choose_worker_count, iterate_batches
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.errors import DivergenceError, UserError
from yolo4.evaluation.coco import STATISTICS, Metrics
from yolo4.evaluation.evaluator import get_category_ids
from yolo4.file_io import format_resume_command
from yolo4.interrupts import defer_interrupts
from yolo4.log import log_info, log_warning
from yolo4.losses.detection_loss import LOSS_NAMES
from yolo4.models.detection_model import DetectionModel
from yolo4.optim.schedule import TrainingSchedule
from yolo4.reports.plots import save_batch, save_curves
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.checkpoint import State, save_checkpoint
from yolo4.serialization.migrations import migrate_optimizer_state
from yolo4.serialization.safetensors_io import BEST_WEIGHTS_FILE, LAST_WEIGHTS_FILE, save_weights
from yolo4.structures.batch import Batch
from yolo4.training.acceleration import check_accelerations, select_acceleration
from yolo4.training.callbacks import CallbackList, HookName, TrainingState
from yolo4.training.input_hashes import check_inputs_are_unchanged, compute_input_hashes
from yolo4.training.logger import LogRecord, TrainingLogger
from yolo4.training.resolve import RunSettings
from yolo4.training.train_step import build_train_step
from yolo4.training.validation import Validator, count_validations_since_best

CURVES_FILE = "curves.png"
PREVIEW_BATCH_COUNT = 2
MIN_STEPS_PER_RECORD = 10  # the epochs of a tiny data set are logged several at a time
MAX_CHECKPOINT_TIME_FRACTION = 0.01
MID_EPOCH_CHECKPOINT_SECONDS = 60
MAX_NONFINITE_STEPS, DIVERGENCE_CHECK_STEPS = 20, 50
EXIT_SECONDS = 0.7  # to plot the curves and to shut Python down


class Trainer:
    def __init__(
        self,
        config: Config,
        settings: RunSettings,
        dataset: DetectionDataset,
        model: DetectionModel,
        run_directory: Path,
        start_time: float,
        distributed: DistributedContext = SINGLE_PROCESS,
        pretraining_images: bytes = b"",
    ):
        """Read the images. Nothing is written to `run_directory` yet.

        Args:
            settings: The result of `resolve_run_settings` for `config` and the train split.
            start_time: The time.monotonic() from which `train.minutes` counts.
            pretraining_images: The `trained_images` of the weights that `model` starts from.
        """
        trained_images = unpack_fingerprints(pretraining_images)
        if config.data.split_by == "content":
            dataset = exclude_images(dataset, "val", trained_images)
        self.config = config
        self.dataset = dataset
        self.run_directory = run_directory
        self.distributed = distributed
        train_split, classes = dataset.get_split("train"), dataset.classes
        device = settings.step.device
        check_accelerations(config.train, device)
        check_cache_directory(config.data, dataset)
        self.batch_dataset = batches = build_batch_dataset(config, train_split, distributed)
        val_images = ImageCache(dataset.get_split("val"), config.data, distributed.local_world_size)
        for images in (batches.image_cache, val_images):
            if distributed.is_main_process and not images.is_decoded:
                verify_images_once(images.split, dataset.source)
        # Built now, so that an invalid transform is rejected before anything is written.
        self._preview_batches = list(map(batches.build_preview_batch, range(PREVIEW_BATCH_COUNT)))

        self.schedule = TrainingSchedule(settings.schedule, start_time)
        self.train_step = build_train_step(config, model, settings.step, classes, distributed)
        self.ema_model = ModelBundle(
            self.train_step.ema.model,
            config.model_copy(update={"device": str(device)}),
            classes,
            list(get_category_ids(train_split, classes).values()),
            pack_fingerprints([*trained_images, *compute_fingerprints(train_split)]),
        )
        self.validator = Validator(val_images, self.ema_model, self.schedule, distributed)
        self._input_hashes = compute_input_hashes(config, dataset)
        self.history: list[LogRecord] = []
        self.metrics: Metrics = {}  # of the latest validation
        self.best_ap = -math.inf
        self.callbacks = CallbackList()
        self._peak_lr = settings.step.optimizer.peak_lr
        self._lr = 0.0
        self._loss_terms = torch.empty(0)  # of the latest step
        self._is_stop_requested = False  # by a callback or by early stopping
        self._is_compiled_on_cpu = False
        self._last_save_time = time.monotonic()
        self._save_seconds = 0.0

    @property
    def is_finished(self) -> bool:
        """Whether the latest step is the run's last."""
        return self.schedule.is_finished or self._is_stop_requested

    def run(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Train until the run is finished. Every rank must call it.

        Raises:
            DivergenceError: If the loss or the gradient stays non-finite.
            KeyboardInterrupt: After SIGINT or SIGTERM, once a checkpoint is saved.
        """
        self._describe_run()
        self._accelerate()
        logger = TrainingLogger(self.run_directory, self.schedule, self.history)
        logger_names = self.config.train.loggers if self.distributed.is_main_process else ()
        with logger.open(logger_names, self.config):
            try:
                self._train(logger, after_step)
            finally:  # the graphs are in a reference cycle, and only they can use their memory pool
                self.train_step.reset_cuda_graphs()
            save_curves(self.history, self.run_directory / CURVES_FILE)
            self._call_hook("on_train_end")

    def _train(self, logger: TrainingLogger, after_step: Callable[[], None]) -> None:
        schedule = self.schedule
        if schedule.is_finished:
            return
        self._lr = self._peak_lr * schedule.get_lr_factor()
        self._call_hook("on_train_start")
        with closing(self._iterate_batches()) as stream, defer_interrupts() as is_signaled:
            while True:
                self._run_step(stream)
                self._call_hook("on_step_end")
                schedule.progress, is_interrupted, should_stop = self.distributed.all_reduce_max(
                    schedule.progress, is_signaled(), self._is_stop_requested
                )
                self._is_stop_requested = bool(should_stop)
                logger.show_progress()

                has_enough_steps = self._unlogged_step_count >= MIN_STEPS_PER_RECORD
                should_log = self.is_finished or (schedule.is_epoch_end and has_enough_steps)
                if should_log or schedule.step % DIVERGENCE_CHECK_STEPS == 0:
                    self._check_divergence()
                if should_log:
                    record = self._end_epoch()
                    logger.log_record(record)
                    if "AP" in record:
                        self._end_validation()
                after_step()
                if self.is_finished or is_interrupted or self._is_checkpoint_due(should_log):
                    self._save_checkpoint()
                if self.is_finished:
                    return
                if is_interrupted:
                    self.distributed.wait_for_all_ranks()  # one rank's exit makes torchrun kill all
                    log_info(f"Stopped. To resume: {self.resume_command}")
                    raise KeyboardInterrupt

    def _run_step(self, stream: Iterator[Batch]) -> None:
        schedule = self.schedule
        self._lr = self._peak_lr * schedule.get_lr_factor()
        batches = list(itertools.islice(stream, self.config.train.accumulate))
        self._loss_terms = self.train_step.run(batches, schedule.step, self._lr, schedule.progress)
        schedule.advance(self._estimate_finish_seconds())

    def _end_validation(self) -> None:
        """Decide, on all ranks together, whether the validation just logged ends the run."""
        self._call_hook("on_validation_end")
        limit = self.config.train.early_stopping
        if limit and not self.is_finished and count_validations_since_best(self.history) >= limit:
            log_info(f"Early stopping: no higher AP in {limit} validation(s).")
            self._request_stop()
        (should_stop,) = self.distributed.all_reduce_max(self._is_stop_requested)
        self._is_stop_requested = bool(should_stop)

    def _request_stop(self) -> None:
        self._is_stop_requested = True

    def _call_hook(self, hook_name: HookName) -> None:
        if not self.callbacks:
            return
        loss_terms = self._loss_terms.clone()  # a CUDA graph overwrites it in the next step
        state = TrainingState(
            step=self.schedule.step,
            epoch=self.schedule.epoch,
            progress=self.schedule.progress,
            lr=self._lr,
            metrics=self.metrics,
            history=tuple(self.history),
            model=self.train_step.model,
            ema_model=self.train_step.ema.model,
            run_directory=self.run_directory,
            config=self.config,
            _loss_terms=dict(zip(LOSS_NAMES, loss_terms, strict=False)),
            _request_stop=self._request_stop,
        )
        self.callbacks.call_hook(hook_name, state)

    @property
    def resume_command(self) -> str:
        return format_resume_command(self.run_directory, bool(list_import_paths(self.config)))

    def _accelerate(self) -> None:
        config, train_step = self.config, self.train_step
        if (
            train_step.device.type == "cpu"
            and self.schedule.step
            and config.train.compile == "auto"
        ):
            # The compiler rounds differently, and a resumed CPU run must be bit-identical.
            train = config.train.model_copy(
                update={"compile": "on" if self._is_compiled_on_cpu else "off"}
            )
            config = config.model_copy(update={"train": train})
        options = select_acceleration(config, self.dataset, train_step, self.schedule)
        train_step.accelerate(options)
        self._is_compiled_on_cpu = options.compile and train_step.device.type == "cpu"
        if enabled_names := [name for name, is_enabled in options._asdict().items() if is_enabled]:
            log_info(f"Accelerated by {', '.join(enabled_names)}.")

    def _iterate_batches(self) -> Generator[Batch, None, None]:
        batches, device = self.batch_dataset, self.train_step.device
        render_on_gpu = self.train_step.acceleration.kernels and can_render_on_gpu(batches)
        worker_count = choose_worker_count(self.config.data.workers, device, batches, render_on_gpu)
        requests = self._iterate_requests()
        return iterate_batches(batches, requests, worker_count, device, render_on_gpu)

    def _iterate_requests(self) -> Iterator[BatchRequest]:
        accumulate = self.config.train.accumulate
        for index in itertools.count(self.schedule.step * accumulate):
            yield BatchRequest(index, self.schedule.predict_progress(index // accumulate))

    @property
    def _unlogged_step_count(self) -> int:
        return self.schedule.step - int(self.history[-1]["step"] if self.history else 0)

    def _check_divergence(self) -> None:
        train_step, step = self.train_step, self.schedule.step
        failure_count = int(train_step.consecutive_nonfinite_steps)
        mostly_failed = self.is_finished and 2 * failure_count > step
        if failure_count < MAX_NONFINITE_STEPS and not mostly_failed:
            return
        terms = zip(LOSS_NAMES, self._loss_terms.tolist(), strict=True)
        names = [name for name, value in terms if not math.isfinite(value)]
        subject = f"the {' and '.join(names)} loss" if names else "the gradient"
        max_weight = max(float(p.detach().abs().max()) for p in train_step.gradients.parameters)
        advice = "Lower train.lr"
        if train_step.objective.dtype != torch.float32:
            advice += ", or set train.precision=fp32"
        raise DivergenceError(
            f"Training diverged: since step {step - failure_count + 1}, {subject} is not finite. "
            f"The learning rate is {self._lr:.2g}, and the largest weight {max_weight:.2g}. "
            f"{advice}."
        )

    def _end_epoch(self) -> LogRecord:
        schedule, validator = self.schedule, self.validator
        *loss_sums, finite_step_count = self.train_step.running_loss_sums.tolist()
        self.train_step.running_loss_sums.zero_()
        record = {"step": schedule.step, "epoch": round(schedule.epoch, 2), "lr": self._lr}
        for name, loss_sum in zip(LOSS_NAMES, loss_sums, strict=True):
            record[f"loss_{name}"] = loss_sum / max(finite_step_count, 1)
        if skipped_count := self._unlogged_step_count - int(finite_step_count):
            record["skipped"] = skipped_count
        if self.is_finished or self.distributed.all_reduce_max(validator.should_validate())[0]:
            self.metrics = self._validate()
            record |= {key: self.metrics[key] for key in STATISTICS}
            if not validator.is_full_size:
                record["size"] = max(validator.input_size)
            elif self.metrics["AP"] >= self.best_ap and self.distributed.is_main_process:
                self.best_ap = self.metrics["AP"]
                save_weights(self.ema_model, self.run_directory / BEST_WEIGHTS_FILE)
        return record | {"seconds": round(schedule.elapsed_seconds, 2)}

    def _validate(self) -> Metrics:
        if self.train_step.acceleration.cuda_graphs:
            with suppress(torch.OutOfMemoryError):
                return self.validator.run()
            self.train_step.reset_cuda_graphs()  # validation cannot allocate from their pool
        return self.validator.run()

    def _estimate_finish_seconds(self) -> float:
        return self.validator.reserved_seconds + 2 * self._save_seconds + EXIT_SECONDS

    def _is_checkpoint_due(self, is_epoch_end: bool) -> bool:
        min_interval = 0 if is_epoch_end else MID_EPOCH_CHECKPOINT_SECONDS
        interval = max(self._save_seconds / MAX_CHECKPOINT_TIME_FRACTION, min_interval)
        return time.monotonic() >= self._last_save_time + interval

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        if self.distributed.is_main_process:
            save_weights(self.validator.get_current_model(), self.run_directory / LAST_WEIGHTS_FILE)
            save_checkpoint(self.run_directory, self.state_dict())
        self._last_save_time = time.monotonic()
        self._save_seconds = self._last_save_time - start_time

    def state_dict(self) -> State:
        """Return the checkpoint. A `progress` of 1 marks a finished run, even one stopped early.

        There is no RNG state, since every random number follows from the seed and the step.
        """
        return self._input_hashes | {
            "train_step": self.train_step.state_dict(),
            "compiled_on_cpu": self._is_compiled_on_cpu,
            "classes": self.ema_model.classes,
            "trained_images": (self.ema_model.trained_images or b"").hex(),
            "step": self.schedule.step,
            "progress": 1.0 if self.is_finished else self.schedule.progress,
            "seconds": self.schedule.elapsed_seconds,
            "validation_seconds": self.validator.total_seconds,
            "history": self.history,
            "metrics": self.metrics,
            "best_ap": self.best_ap,
        }

    def load_state_dict(self, state: State) -> None:
        check_inputs_are_unchanged(self._input_hashes, state, self.dataset)
        try:
            step_state = migrate_optimizer_state(state["train_step"], self.train_step.optimizer)  # type: ignore[arg-type]
            self.train_step.load_state_dict(step_state)
        except (RuntimeError, ValueError, KeyError):
            message = f"{self.run_directory}: config.yaml does not match the checkpoint."
            raise UserError(message) from None
        self.schedule.step, self.schedule.progress = state["step"], state["progress"]
        self.schedule.start_time -= state["seconds"]
        self.validator.total_seconds = state["validation_seconds"]
        self.history, self.metrics = state["history"], state["metrics"]
        self.best_ap = state["best_ap"]
        self._is_compiled_on_cpu = state["compiled_on_cpu"]

    def _describe_run(self) -> None:
        """Print a summary, and save the preview batches of a new run."""
        images, preprocessor = self.batch_dataset.image_cache, self.train_step.preprocessor
        devices = str(preprocessor.device)
        if self.distributed.world_size > 1:
            devices += f" and {self.distributed.world_size - 1} more"
        val_image_count = len(self.dataset.get_split("val"))
        parameter_count = sum(parameter.numel() for parameter in self.train_step.model.parameters())
        log_info(
            f"{len(images.split)} training and {val_image_count} validation images, "
            f"{len(self.dataset.classes)} classes. {parameter_count:,} parameters at "
            f"{images.input_size[0]}x{images.input_size[1]}, on {devices} in "
            f"{str(preprocessor.dtype).removeprefix('torch.')}. Writing to {self.run_directory}"
        )
        if not images.is_decoded and self.config.data.cache == "auto":
            log_warning(
                "the images do not fit in memory, so each epoch decodes them again. "
                "data.cache=disk avoids that."
            )
        if self.schedule.step == 0:
            for index, batch in enumerate(self._preview_batches):
                inputs = prepare_inputs(
                    batch, preprocessor.device, torch.float32, preprocessor.style_generator
                )
                save_batch(*inputs, self.dataset.classes, self.run_directory / f"batch{index}.jpg")
        self._preview_batches = []
