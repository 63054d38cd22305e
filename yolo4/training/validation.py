"""Validation during a run, limited to a fraction of its time."""

import time
from collections.abc import Iterable, Mapping

from yolo4.data.image_cache import ImageCache
from yolo4.data.multiscale import get_progressive_size
from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.evaluation.coco import Metrics
from yolo4.evaluation.evaluator import evaluate_split
from yolo4.optim.schedule import TrainingSchedule
from yolo4.serialization.bundle import ModelBundle

MAX_RESERVED_FRACTION = 0.5  # of a time limit; a longer final pass exceeds the limit
INITIAL_COST_RATIO = 1.1  # an image's validation time over its training time, until it is measured


class Validator:
    def __init__(
        self,
        images: ImageCache,
        model: ModelBundle,
        schedule: TrainingSchedule,
        distributed: DistributedContext = SINGLE_PROCESS,
    ):
        self.images, self.model = images, model
        self.schedule, self.distributed = schedule, distributed
        self.total_seconds = 0.0
        self._measured_seconds = 0.0

    @property
    def estimated_seconds(self) -> float:
        """The duration of one pass."""
        image_seconds = self.schedule.seconds_per_step / self.schedule.settings.images_per_step
        return self._measured_seconds or INITIAL_COST_RATIO * image_seconds * len(self.images.split)

    @property
    def reserved_seconds(self) -> float:
        """The part of the run's time limit that is kept for the final pass."""
        return min(
            self.estimated_seconds,
            MAX_RESERVED_FRACTION * self.schedule.settings.time_limit_seconds,
        )

    def should_validate(self) -> bool:
        """Return whether there is time for a pass now, as well as for the final one.

        Early stopping needs a pass after every epoch, so it overrides `train.validation_share`.
        """
        config, schedule = self.model.config.train, self.schedule
        fits_time_limit = 2 * self.estimated_seconds <= schedule.remaining_seconds
        if config.early_stopping and self.is_full_size and fits_time_limit:
            return True
        fraction = config.validation_share
        projected_seconds = schedule.elapsed_seconds / max(schedule.progress, 1e-9)
        run_seconds = min(schedule.settings.time_limit_seconds, projected_seconds)
        return fraction == 1 or (
            self.total_seconds + self.estimated_seconds <= fraction * schedule.elapsed_seconds
            and self.total_seconds + 2 * self.estimated_seconds <= fraction * run_seconds
        )

    @property
    def input_size(self) -> tuple[int, int]:
        """The current training size: during progressive resizing, the full size detects nothing."""
        return get_progressive_size(
            self.images.input_size, self.model.config.train, self.schedule.progress
        )

    @property
    def is_full_size(self) -> bool:
        return self.input_size == self.images.input_size

    def get_current_model(self) -> ModelBundle:
        """Return the model with the input size at which it currently works."""
        config = self.model.config
        if self.is_full_size:
            return self.model
        data = config.data.model_copy(update={"size": self.input_size})
        return self.model._replace(config=config.model_copy(update={"data": data}))

    def run(self) -> Metrics:
        start_time, model = time.monotonic(), self.get_current_model()
        if model.config.inference.cuda_graphs == "auto":  # a probe would take the trainer's memory
            inference = model.config.inference.model_copy(update={"cuda_graphs": "off"})
            model = model._replace(config=model.config.model_copy(update={"inference": inference}))
        result = evaluate_split(model, self.images, model.classes, self.distributed)
        seconds = time.monotonic() - start_time
        self.total_seconds += seconds
        # Scaled by the side, since the model's time grows with the area and that of NMS does not.
        self._measured_seconds = seconds * max(self.images.input_size) / max(self.input_size)
        return result.metrics


def count_validations_since_best(history: Iterable[Mapping[str, float]]) -> int:
    """Return how many validations in `history` follow the first one with the highest AP.

    Those at a reduced input size, whose records have a `size`, are not comparable and do not count.
    """
    scores = [record["AP"] for record in history if "AP" in record and "size" not in record]
    return len(scores) - 1 - scores.index(max(scores)) if scores else 0
