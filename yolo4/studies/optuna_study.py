"""Schedules tuning trials with Optuna, whose journal file lets an interrupted search resume."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from yolo4.errors import UserError
from yolo4.studies.jobs import Job
from yolo4.studies.result_store import (
    RUNS_SUBDIRECTORY,
    RunKeyHasher,
    RunResult,
    hash_json,
    read_result,
)
from yolo4.studies.search_space import ParameterRange, SearchSpace

JOURNAL_FILE = "optuna.log"
BASE_TRIAL = -1  # the trial number of the base config, which is not in the journal
PRUNING_POINTS = (0.3, 0.6)  # fractions of a run
MIN_TRIALS_BEFORE_PRUNING = 5
POPULATION_SIZE = 8
_STUDY_NAME_KEYS = {"ranges", "sampler", "prune"}  # changing one starts a new Optuna study


class TrialRecord(NamedTuple):
    """The outcome of one trial."""

    title: str
    values: dict[str, Any]  # the sampled config values, by dotted key
    status: str
    message: str
    ap: float  # NaN without a score
    intermediate_values: dict[float, float]  # AP at each of PRUNING_POINTS
    run_path: str  # relative to the study directory


class TrialScheduler:
    """Turns Optuna's proposals into jobs, and reports their results back to it.

    The caller must hold the lock of the study `directory`.
    """

    def __init__(self, search: SearchSpace, directory: Path, hasher: RunKeyHasher):
        self._search = search
        self._directory = directory
        self._hasher = hasher
        self._records: dict[int, TrialRecord] = {}  # of finished trials, by trial number
        self._running: dict[Path, tuple[int, dict[str, Any]]] = {}  # by run directory
        self.base_job = self._create_job(BASE_TRIAL, {})

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (directory / f"{JOURNAL_FILE}.lock").unlink(missing_ok=True)  # left by a killed process
        journal_path = str(directory / JOURNAL_FILE)
        backend = JournalFileBackend(journal_path, JournalFileOpenLock(journal_path))
        study_identity = [
            self.base_job.run_directory.name,
            *self.base_job.evaluation_configs,
            search.spec.model_dump_json(include=_STUDY_NAME_KEYS),
        ]
        self._study = optuna.create_study(
            storage=JournalStorage(backend),
            study_name=hash_json(study_identity),
            direction="maximize",
            load_if_exists=True,
        )
        if self.base_job.is_finished():
            self._records[BASE_TRIAL] = self._read_record(BASE_TRIAL, {})
        for trial in self._study.trials:
            if trial.state.is_finished():
                self._records[trial.number] = self._read_record(trial.number, trial.params)

    @property
    def records(self) -> list[TrialRecord]:
        """The finished trials in order, starting with the base config."""
        return [self._records[number] for number in sorted(self._records)]

    @property
    def is_finished(self) -> bool:
        """Whether the base config and all requested trials have finished."""
        return BASE_TRIAL in self._records and len(self._records) > self._search.spec.trials

    def generate_jobs(self) -> Iterator[Job]:
        """Yield the remaining jobs. Stop early at one that needs the weights of a running job."""
        for number, values in self._propose_trials():
            try:
                job = self._create_job(number, values)
            except UserError:  # each value is valid, but their combination is not
                self._finish_trial(number, values)
                continue
            if job.run_directory in self._running:
                return
            self._running[job.run_directory] = (number, values)
            if job.is_finished():
                self.record_result(job)
            else:
                yield job

    def record_result(self, job: Job) -> None:
        """Report the stored result of a job from `generate_jobs` to Optuna."""
        number, values = self._running.pop(job.run_directory)
        self._finish_trial(number, values)

    def _propose_trials(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the number and values of each unfinished trial, and then of new trials."""
        existing_trials = self._study.trials
        if BASE_TRIAL not in self._records:
            yield BASE_TRIAL, {}
        for existing in existing_trials:
            if existing.number not in self._records:
                yield existing.number, existing.params
        distributions = {
            key: _build_distribution(parameter_range)
            for key, parameter_range in self._search.ranges.items()
        }
        for number in range(len(existing_trials), self._search.spec.trials):
            # Reseeded for each trial, or a resumed search would repeat its first proposals.
            self._study.sampler = _build_sampler(self._search.spec.sampler, seed=number)
            trial = self._study.ask(distributions)
            yield trial.number, trial.params

    def _create_job(self, number: int, values: dict[str, Any]) -> Job:
        config = self._search.build_config(values)
        thresholds = {}
        if self._search.spec.prune:
            thresholds = {point: self._compute_threshold(point, number) for point in PRUNING_POINTS}
        return Job(
            self._directory / RUNS_SUBDIRECTORY / self._hasher.compute_run_key(config),
            _format_title(number),
            {self._hasher.compute_evaluation_key(config): config},
            self._hasher.data_hash,
            self._search.spec.threads,
            thresholds,
        )

    def _compute_threshold(self, progress: float, number: int) -> float:
        """Apply the median rule before the trial starts, so that its worker needs no journal."""
        scores = [
            record.intermediate_values[progress]
            for record in self._records.values()
            if progress in record.intermediate_values
        ]
        if number == BASE_TRIAL or len(scores) < MIN_TRIALS_BEFORE_PRUNING:
            return -1  # no AP is lower
        return statistics.median(scores)

    def _read_record(self, number: int, values: dict[str, Any]) -> TrialRecord:
        try:
            job = self._create_job(number, values)
        except UserError as error:
            return TrialRecord(
                _format_title(number), values, "refused", str(error), math.nan, {}, ""
            )
        result = read_result(job.run_directory) or RunResult("failed")
        return TrialRecord(
            job.title,
            values,
            result.status,
            result.message,
            job.get_ap(result),
            result.milestones,
            job.run_directory.relative_to(self._directory).as_posix(),
        )

    def _finish_trial(self, number: int, values: dict[str, Any]) -> None:
        """Record a trial. A failed one stays unfinished in the journal, so a rerun retries it."""
        record = self._read_record(number, values)
        self._records[number] = record
        if number == BASE_TRIAL:
            return
        if record.ap >= 0:
            self._study.tell(number, record.ap)
        elif record.status == "diverged":
            self._study.tell(number, 0)  # so that the sampler avoids these values
        elif record.status in ("pruned", "refused"):
            self._study.tell(number, state=TrialState.PRUNED)


def _format_title(number: int) -> str:
    return "the base" if number == BASE_TRIAL else f"trial {number}"


def _build_sampler(name: str, seed: int) -> optuna.samplers.BaseSampler:
    if name == "evolution":
        return optuna.samplers.NSGAIISampler(population_size=POPULATION_SIZE, seed=seed)
    if name == "tpe":
        return optuna.samplers.TPESampler(n_startup_trials=POPULATION_SIZE, seed=seed)
    return optuna.samplers.RandomSampler(seed)


def _build_distribution(parameter_range: ParameterRange) -> BaseDistribution:
    values = parameter_range.values
    if isinstance(values, list):
        return CategoricalDistribution(values)
    if parameter_range.is_integer:
        return IntDistribution(int(values.low), int(values.high), values.log)
    return FloatDistribution(values.low, values.high, values.log)
