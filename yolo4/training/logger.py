"""Training logs: the terminal, metrics.jsonl and the experiment trackers."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from yolo4.config.schema import Config
from yolo4.evaluation.coco import STATISTICS
from yolo4.log import log_info
from yolo4.losses.detection_loss import LOSS_NAMES
from yolo4.optim.schedule import TrainingSchedule
from yolo4.training.experiment_loggers import EXPERIMENT_LOGGERS, ExperimentLogger

LogRecord = dict[str, float]
MAX_SILENT_SECONDS = 60  # between two lines of output that is not a terminal


class TrainingLogger:
    def __init__(self, run_directory: Path, schedule: TrainingSchedule, history: list[LogRecord]):
        """On a resume, `history` replaces whatever was logged after the checkpoint."""
        self.history = history
        self._run_directory = run_directory
        self._schedule = schedule
        self._start = (schedule.elapsed_seconds, schedule.progress)
        self._metrics_path = run_directory / "metrics.jsonl"
        self._metrics_path.write_text("".join(json.dumps(record) + "\n" for record in history))
        self._experiment_loggers: list[ExperimentLogger] = []
        self._last_print_time = time.monotonic()
        console = Console()
        self._bar = Progress(
            TextColumn("epoch {task.fields[epoch]:.1f}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=1, epoch=schedule.epoch)

    @contextmanager
    def open(self, logger_names: Sequence[str], config: Config) -> Iterator[None]:
        """Show the progress bar, and log to the named experiment trackers, within the block."""

        def close_experiment_loggers(error_type: object, *_: object) -> None:
            for logger in self._experiment_loggers:
                logger.close(is_finished=error_type is None)

        with ExitStack() as stack:
            stack.push(close_experiment_loggers)
            for name in dict.fromkeys(logger_names):
                logger = EXPERIMENT_LOGGERS[name](self._run_directory, config, self._schedule.step)
                self._experiment_loggers.append(logger)
            if not self._bar.disable:
                stack.enter_context(self._bar)
            yield

    def show_progress(self) -> None:
        schedule = self._schedule
        self._bar.update(
            self._task,
            completed=schedule.progress,
            epoch=schedule.epoch,
            description=self._format_remaining_time(),
        )
        if self._bar.disable and time.monotonic() > self._last_print_time + MAX_SILENT_SECONDS:
            self._print_line(f"epoch {schedule.epoch:>5.1f}  {self._format_remaining_time()}")

    def log_record(self, record: LogRecord) -> None:
        self.history.append(record)
        with self._metrics_path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        values = {
            f"{'val' if key in STATISTICS else 'train'}/{key}": value
            for key, value in record.items()
            if key not in ("step", "seconds")
        }
        for logger in self._experiment_loggers:
            logger.log_metrics(values, int(record["step"]))
        fields = [f"epoch {record['epoch']:>5.1f}"]
        fields += [f"{name} {record[f'loss_{name}']:.3f}" for name in LOSS_NAMES]
        fields.append(self._format_remaining_time())
        if "AP" in record:
            fields.append(f"AP {record['AP']:.3f}  AP50 {record['AP50']:.3f}")
        if "size" in record:
            fields.append(f"at size {record['size']}")
        if "skipped" in record:
            fields.append(f"({record['skipped']} steps skipped: not finite)")
        self._print_line("  ".join(fields))

    def _print_line(self, line: str) -> None:
        log_info(line)
        self._last_print_time = time.monotonic()

    def _format_remaining_time(self) -> str:
        schedule = self._schedule
        start_seconds, start_progress = self._start
        run_seconds = (schedule.elapsed_seconds - start_seconds) / max(
            schedule.progress - start_progress, 1e-9
        )
        seconds = min(run_seconds * (1 - schedule.progress), schedule.remaining_seconds)
        return f"{timedelta(seconds=round(min(seconds, 1e9)))} left"
