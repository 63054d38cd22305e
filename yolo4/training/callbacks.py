"""The hooks through which a user's code observes a run. Importing them does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from yolo4.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from yolo4.config.schema import Config
    from yolo4.evaluation.coco import Metrics
    from yolo4.models.detection_model import DetectionModel

HookName = Literal["on_train_start", "on_step_end", "on_validation_end", "on_train_end"]


@dataclass(frozen=True)
class TrainingState:
    """A snapshot of a run, for one hook. The two models are the run's own, not copies.

    Attributes:
        step: The number of completed optimizer steps, those before a resume included.
        epoch: The number of completed epochs, with a fractional part.
        progress: The completed fraction of the schedule, from 0 to 1.
        lr: The learning rate of the latest step. In `on_train_start`, that of the next step.
        metrics: The COCO statistics of the latest validation, such as `AP`. Empty before the first.
        history: The records of metrics.jsonl so far.
        model: The module that is being trained, on its device and in training mode.
        ema_model: The moving average of `model`, which is what the run validates and saves.
        run_directory: The directory to which the run writes.
        config: The run's config, as in config.yaml.
    """

    step: int
    epoch: float
    progress: float
    lr: float
    metrics: Metrics = field(repr=False)
    history: Sequence[Mapping[str, float]] = field(repr=False)
    model: DetectionModel = field(repr=False)
    ema_model: DetectionModel = field(repr=False)
    run_directory: Path
    config: Config = field(repr=False)
    _loss_terms: Mapping[str, Tensor] = field(repr=False)
    _request_stop: Callable[[], None] = field(repr=False)

    @property
    def losses(self) -> dict[str, float]:
        """The latest step's `box`, `objectness` and `class` losses. Empty in `on_train_start`.

        Reading it synchronizes with the device.
        """
        return {name: float(term) for name, term in self._loss_terms.items()}

    def request_stop(self) -> None:
        """Make the current step the last one, or in `on_train_start` the next step.

        The run ends normally: it validates, saves its weights and is marked as finished. Call this
        within a hook, not from another thread.
        """
        self._request_stop()


class Callback:
    """The base class for the `callbacks` of `yolo4.train`. Override the hooks that you need.

    Hooks run on rank 0 only. An exception in one ends the run, and reaches the caller unchanged.
    """

    def on_train_start(self, state: TrainingState) -> None:
        """Run before the first step of a new or a resumed run."""

    def on_step_end(self, state: TrainingState) -> None:
        """Run after each optimizer step."""

    def on_validation_end(self, state: TrainingState) -> None:
        """Run after each validation. Its results are `state.metrics` and `state.history[-1]`."""

    def on_train_end(self, state: TrainingState) -> None:
        """Run once the final weights are saved. An interrupted or failed run does not call it."""


class CallbackList:
    """Calls one hook of each callback, in order."""

    def __init__(self, callbacks: Iterable[Callback] = ()):
        """Raise a UserError unless `callbacks` contains only `Callback` instances."""
        if not isinstance(callbacks, Iterable):
            raise UserError(f"callbacks is {callbacks!r}; expected a list of yolo4.Callback.")
        self._callbacks = list(callbacks)
        for index, callback in enumerate(self._callbacks):
            if not isinstance(callback, Callback):
                raise UserError(
                    f"callbacks[{index}] is {callback!r}; expected an instance of yolo4.Callback."
                )
        self.has_raised = False

    def __len__(self) -> int:
        return len(self._callbacks)

    def call_hook(self, hook_name: HookName, state: TrainingState) -> None:
        try:
            for callback in self._callbacks:
                getattr(callback, hook_name)(state)
        except Exception:
            self.has_raised = True
            raise
