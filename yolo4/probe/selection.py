"""Chooses the fastest accelerations that agree with eager PyTorch and amortize their start-up."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.log import log_warning_once
from yolo4.probe.cache import ProbeCache
from yolo4.probe.measurement import EAGER_CANDIDATE, Candidate, ProbeResult, Workload
from yolo4.probe.process import ProbeProcess

MIN_GAIN = 0.05  # of a step's time; a smaller difference may be timing noise
BASELINE_TIMEOUT_SECONDS = 240.0
# Fractions of a run's remaining time limit: for the expected cost of a probe, and for its timeout.
MAX_COST_FRACTION = 1 / 3
MAX_TIMEOUT_FRACTION = 1 / 2


class Acceleration(NamedTuple):
    """An optional speed-up, with the estimates that decide whether to probe it."""

    key: str  # in the config, such as train.compile
    setting: str  # auto, on or off
    unavailable_reason: str  # empty if this machine and this config can use it
    expected_gain: float  # the fraction of a step's time that it may save
    expected_cost_seconds: float  # of its probe and its start-up
    timeout_seconds: float = 0  # in addition to BASELINE_TIMEOUT_SECONDS


class RunLength(NamedTuple):
    """The remaining steps and time of a run."""

    step_count: float = math.inf
    estimated_step_seconds: float = 1.0  # used until a probe has measured it
    time_limit_seconds: float = math.inf


class ProbeRecord(NamedTuple):
    candidate: Candidate
    result: ProbeResult


class Selector:
    """Adds the `auto` accelerations one at a time, and keeps each that improves on the best so far.

    Every decision is a collective, so all ranks select the same candidate.
    """

    def __init__(
        self,
        workload: Workload,
        run_length: RunLength,
        distributed: DistributedContext = SINGLE_PROCESS,
        refresh_cache: bool = False,
    ):
        self.records: list[ProbeRecord] = []
        self._workload = workload
        self._run_length = run_length
        self._distributed = distributed
        self._refresh_cache = refresh_cache
        self._timeouts: dict[str, float] = {}
        self._deadline = time.monotonic() + run_length.time_limit_seconds
        self._process = ProbeProcess(workload)

    def select(
        self, accelerations: Sequence[Acceleration], always_measure_eager: bool = False
    ) -> Candidate:
        """Return the keys to enable. Those that are set to `on` are enabled without a probe."""
        available = [
            acceleration
            for acceleration in accelerations
            if acceleration.setting != "off"
            and self._is_true_on_all_ranks(not acceleration.unavailable_reason)
        ]
        for acceleration in accelerations:
            if acceleration.setting == "on" and (reason := acceleration.unavailable_reason):
                log_warning_once(f"{acceleration.key} is not used: {reason}.")
        best = tuple(sorted(item.key for item in available if item.setting == "on"))
        self._timeouts = {item.key: item.timeout_seconds for item in available}
        with closing(self._process):
            if always_measure_eager:
                self._measure_on_all_ranks(EAGER_CANDIDATE, "automatic acceleration")
            for acceleration in available:
                if acceleration.setting != "auto":
                    continue
                candidate = tuple(sorted((*best, acceleration.key)))
                is_worth_probing = self._is_worth_probing(acceleration, best, candidate)
                if not self._is_true_on_all_ranks(is_worth_probing):
                    continue
                baseline = self._measure_on_all_ranks(best, "automatic acceleration")
                if not baseline:
                    break
                result = self._measure_on_all_ranks(candidate, acceleration.key)
                if result and self._is_true_on_all_ranks(self._is_improvement(result, baseline)):
                    best = candidate
        return best

    def _is_worth_probing(
        self, acceleration: Acceleration, best: Candidate, candidate: Candidate
    ) -> bool:
        baseline = self._get_cached_result(best)
        if baseline and self._get_cached_result(candidate):
            return True
        measured_seconds = baseline.step_seconds if baseline else 0
        run_seconds = self._get_run_seconds(
            measured_seconds or self._run_length.estimated_step_seconds
        )
        return acceleration.expected_cost_seconds < min(
            acceleration.expected_gain * run_seconds, MAX_COST_FRACTION * self._remaining_seconds
        )

    def _is_improvement(self, result: ProbeResult, baseline: ProbeResult) -> bool:
        gain = 1 - result.step_seconds / baseline.step_seconds
        saved_seconds = gain * self._get_run_seconds(baseline.step_seconds)
        return gain >= MIN_GAIN and saved_seconds > result.startup_seconds

    def _measure_on_all_ranks(self, candidate: Candidate, subject: str) -> ProbeResult | None:
        """Return None, with a warning about `subject`, if `candidate` fails on any rank."""
        result = self._get_cached_result(candidate) or self._run_probe(candidate)
        if candidate not in dict(self.records):
            self.records.append(ProbeRecord(candidate, result))
        for rank_result in self._distributed.all_gather_object(result):
            if rank_result.status != "ok":
                log_warning_once(f"{subject} is off: in its probe, {rank_result.message}.")
                return None
        return result

    def _run_probe(self, candidate: Candidate) -> ProbeResult:
        full_timeout = BASELINE_TIMEOUT_SECONDS + sum(self._timeouts[key] for key in candidate)
        timeout = min(full_timeout, MAX_TIMEOUT_FRACTION * self._remaining_seconds)
        deadline = time.monotonic() + timeout
        cache = ProbeCache(self._workload)
        with cache.lock(timeout):
            if result := self._get_cached_result(candidate):  # another rank has just measured it
                return result
            remaining_timeout = max(0, deadline - time.monotonic())
            result = self._process.measure(candidate, remaining_timeout)
            # An eager failure is not about an acceleration, and a short timeout proves nothing.
            is_eager_failure = candidate == EAGER_CANDIDATE and result.status != "ok"
            is_early_timeout = result.status == "timeout" and remaining_timeout < full_timeout - 1
            if not (is_eager_failure or is_early_timeout):
                cache.store(candidate, result)
        return result

    def _get_cached_result(self, candidate: Candidate) -> ProbeResult | None:
        results = dict(self.records)
        if candidate in results or self._refresh_cache:
            return results.get(candidate)
        return ProbeCache(self._workload).load(candidate)

    def _is_true_on_all_ranks(self, condition: bool) -> bool:
        return all(self._distributed.all_gather_object(condition))

    def _get_run_seconds(self, step_seconds: float) -> float:
        return min(self._run_length.step_count * step_seconds, self._remaining_seconds)

    @property
    def _remaining_seconds(self) -> float:
        return max(0, self._deadline - time.monotonic())
