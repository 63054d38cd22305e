"""The unit of work of a study: train one config, and evaluate it with several post-processings."""

import math
from pathlib import Path
from typing import NamedTuple

from yolo4.config.schema import Config
from yolo4.studies.result_store import RunResult, read_result
from yolo4.version import VERSION


class Job(NamedTuple):
    """Everything that a worker on any machine needs to produce one run's result."""

    run_directory: Path
    title: str
    # By evaluation key. The configs differ only in post-processing.
    evaluation_configs: dict[str, Config]
    data_hash: str
    thread_count: int
    # By training progress, from 0 to 1: the AP below which the run is pruned.
    pruning_thresholds: dict[float, float] = {}  # noqa: RUF012
    version: str = VERSION  # of the process that created the job

    @property
    def config(self) -> Config:
        """The config to train."""
        return next(iter(self.evaluation_configs.values()))

    def read_reusable_result(self) -> RunResult | None:
        """Return the stored result, or None if the run has to be trained."""
        result = read_result(self.run_directory)
        retried_statuses = ("failed",) if self.pruning_thresholds else ("failed", "pruned")
        return result if result and result.status not in retried_statuses else None

    def is_finished(self) -> bool:
        """Return whether neither training nor an evaluation remains."""
        result = self.read_reusable_result()
        if not result:
            return False
        return result.status != "trained" or self.evaluation_configs.keys() <= result.scores.keys()

    def get_ap(self, result: RunResult) -> float:
        """Return the AP of the job's first evaluation in `result`, or NaN if it is missing."""
        score = result.scores.get(next(iter(self.evaluation_configs)))
        return score.metrics["AP"] if score else math.nan

    def describe_outcome(self) -> str:
        """Return the stored AP, or the status and its cause, for a progress message."""
        result = read_result(self.run_directory)
        if not result:
            return "failed"
        ap = self.get_ap(result)
        return f"{result.status}. {result.message}" if math.isnan(ap) else f"AP {ap:.3f}"
