"""The progress of a run, by steps or by wall-clock time, and the learning rate schedule."""

import math
import statistics
import time
from collections import deque
from typing import Literal, NamedTuple

FINAL_LR_FACTOR = 0.01


class ScheduleSettings(NamedTuple):
    step_count: float  # infinite if only the time limit ends the run
    time_limit_seconds: float  # infinite without one
    image_count: int  # in one epoch
    images_per_step: float  # a mean, if the batch size varies
    lr_decay: Literal["linear", "cosine", "step"]
    warmup_fraction: float


class TrainingSchedule:
    def __init__(self, settings: ScheduleSettings, start_time: float):
        """`start_time` is the time.monotonic() from which the time limit counts."""
        self.settings = settings
        self.start_time = start_time
        self.step = 0
        self.progress = 0.0  # 0 to 1
        self._last_step_seconds: float | None = None
        self._step_durations: deque[float] = deque(maxlen=15)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        """Seconds until the time limit, or infinity."""
        return max(0, self.settings.time_limit_seconds - self.elapsed_seconds)

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1

    @property
    def epoch(self) -> float:
        return self.step * self.settings.images_per_step / self.settings.image_count

    @property
    def is_epoch_end(self) -> bool:
        """Whether the last step completed an epoch."""
        images_per_step = self.settings.images_per_step
        return self.step * images_per_step % self.settings.image_count < images_per_step

    @property
    def seconds_per_step(self) -> float:
        """The median of recent steps, or 0 while warm-up steps could still dominate it."""
        return statistics.median(self._step_durations) if len(self._step_durations) > 3 else 0.0

    def advance(self, reserved_seconds: float) -> None:
        """Count a step. `reserved_seconds` of the time limit are kept for ending the run.

        Under a time limit, the remaining schedule is spread over the remaining time. The first
        step, which may compile, is not timed.
        """
        self.step += 1
        now = self.elapsed_seconds
        duration = now - (self._last_step_seconds or now)
        self._last_step_seconds = now
        self._step_durations.append(duration)
        remaining = self.settings.time_limit_seconds - reserved_seconds - now
        time_progress = 1.0
        if remaining > 0:
            time_progress = self.progress + (1 - self.progress) * duration / (duration + remaining)
        self.progress = min(1, max(self.step / self.settings.step_count, time_progress))

    def predict_progress(self, step: int) -> float:
        """Return the progress at a prefetched `step`. It is exact without a time limit."""
        return max(self.progress, step / self.settings.step_count)

    def get_lr_factor(self) -> float:
        """Return the current learning rate as a fraction of the peak."""
        progress = self.progress
        match self.settings.lr_decay:
            case "cosine":
                cosine = 1 + math.cos(math.pi * progress)
                factor = FINAL_LR_FACTOR + (1 - FINAL_LR_FACTOR) * cosine / 2
            case "linear":
                factor = 1 - (1 - FINAL_LR_FACTOR) * progress
            case "step":
                factor = 0.1 ** ((progress >= 0.8) + (progress >= 0.9))
        if progress < self.settings.warmup_fraction:
            factor *= max(FINAL_LR_FACTOR, progress / self.settings.warmup_fraction)
        return factor
