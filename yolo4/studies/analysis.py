"""Estimates each factor's effect from a study's runs, and selects the best variant."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from yolo4.errors import UserError
from yolo4.studies.designs import Variant
from yolo4.studies.result_store import EvaluationScore, RunResult, read_result
from yolo4.studies.statistics import (
    NOT_SIGNIFICANT,
    EffectEstimate,
    apply_holm_correction,
    estimate_effect,
)
from yolo4.studies.study import AblationStudy

ACCURACY_METRICS = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
COST_METRICS = ("seconds", "parameters", "gflops", "latency_ms")
ALL_METRICS = ACCURACY_METRICS + COST_METRICS


class VariantRun(NamedTuple):
    """The result of one variant with one seed."""

    variant: Variant
    seed: int
    directory: Path
    result: RunResult
    score: EvaluationScore | None

    @classmethod
    def read(cls, variant: Variant, seed: int, directory: Path, evaluation_key: str) -> Self:
        """Read the result in `directory`. A missing result counts as a failure."""
        result = read_result(directory) or RunResult("failed")
        return cls(variant, seed, directory, result, result.scores.get(evaluation_key))

    @property
    def status(self) -> str:
        """The run's status, or `failed` if it was trained and its evaluation failed."""
        if self.result.status == "trained" and not self.score:
            return "failed"
        return self.result.status

    @property
    def metrics(self) -> dict[str, float]:
        """The values of ALL_METRICS, except for object sizes that the data lacks."""
        if not self.score:
            return {}
        statistics = self.score.metrics
        return {key: statistics[key] for key in ACCURACY_METRICS if statistics[key] >= 0} | {
            "seconds": self.result.seconds,
            "parameters": self.result.parameters,
            "gflops": self.result.gflops,
            "latency_ms": self.score.latency_ms,
        }


class Effect(NamedTuple):
    """The difference between the metrics with a factor and without it.

    Attributes:
        name: The factor's name.
        changes: The estimate for each of ALL_METRICS. AP is a fraction.
        verdict: `helps`, `hurts` or `not resolved`, from the significance of the change in AP.
        more_seeds: The additional seeds needed for significance: 0 if it is reached, NaN if
            unknown, and infinity if there are too many.
    """

    name: str
    changes: dict[str, EffectEstimate]
    verdict: str
    more_seeds: float


class BestVariant(NamedTuple):
    """The recommended combination of factors."""

    variant: Variant
    is_tested: bool  # whether the study trained this combination


@dataclass(frozen=True)
class AblationResult:
    """The result of `yolo4.ablate`.

    Attributes:
        folder: The study directory.
        effects: The effect of each factor, or of each row after the first.
        runs: The result of each variant and seed.
        best_variant: None if every variant has a run without a score.
    """

    folder: Path
    effects: list[Effect]
    runs: list[VariantRun]
    best_variant: BestVariant | None

    def get_values(self, variant: Variant, metric: str) -> list[float]:
        """Return the value of `metric` for each seed of `variant` that has one."""
        run_metrics = (run.metrics for run in self.runs if run.variant == variant)
        return [metrics[metric] for metrics in run_metrics if metric in metrics]

    def mean(self, variant: Variant, metric: str) -> float:
        """Return the mean of `metric` over the seeds of `variant`, or NaN if it has no values."""
        return fmean(self.get_values(variant, metric) or [math.nan])


def analyze_study(study: AblationStudy, runs: list[VariantRun], directory: Path) -> AblationResult:
    """Estimate and test the effect of each contrast of `study`, and select the best variant."""
    scores = {metric: _group_by_seed(runs, metric) for metric in ALL_METRICS}
    contrasts = study.design.contrasts
    contrast_changes = [
        {metric: estimate_effect(contrast, scores[metric]) for metric in ALL_METRICS}
        for contrast in contrasts
    ]
    verdicts = apply_holm_correction([changes["AP"] for changes in contrast_changes])
    effects = []
    for contrast, changes, verdict in zip(contrasts, contrast_changes, verdicts, strict=True):
        more_seeds: float = 0
        if verdict == NOT_SIGNIFICANT:
            more_seeds = changes["AP"].estimate_additional_seeds(len(contrasts))
        effects.append(Effect(contrast.name, changes, verdict, more_seeds))
    ablation = AblationResult(directory, effects, runs, None)
    return replace(ablation, best_variant=_select_best_variant(study, ablation))


def _group_by_seed(runs: list[VariantRun], metric: str) -> list[dict[Variant, float]]:
    values_by_seed: dict[int, dict[Variant, float]] = {run.seed: {} for run in runs}
    for run in runs:
        if (value := run.metrics.get(metric)) is not None:
            values_by_seed[run.seed][run.variant] = value
    return list(values_by_seed.values())


def _select_best_variant(study: AblationStudy, ablation: AblationResult) -> BestVariant | None:
    """Select by point estimates, significant or not. A variant with a failed seed is excluded."""
    failed_variants = {run.variant for run in ablation.runs if not run.score}
    valid_variants = [v for v in study.design.variants if v not in failed_variants]
    if not valid_variants:
        return None
    best_tested = max(valid_variants, key=lambda variant: ablation.mean(variant, "AP"))
    if study.design_name in ("grid", "rows"):
        return BestVariant(best_tested, is_tested=True)

    ap_gains = {
        effect.name: effect.changes["AP"].change
        for effect, contrast in zip(ablation.effects, study.design.contrasts, strict=True)
        if effect.changes["AP"].change > 0 and not failed_variants.issuperset(contrast.on)
    }
    combined = Variant()
    for name in sorted(ap_gains, key=ap_gains.__getitem__, reverse=True):
        try:
            study.build_config(combined | {name})
        except UserError:  # the factor conflicts with one that has a larger gain
            continue
        combined |= {name}
    if combined in failed_variants:
        return BestVariant(best_tested, is_tested=True)
    return BestVariant(combined, is_tested=combined in valid_variants)
