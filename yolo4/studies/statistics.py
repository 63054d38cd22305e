"""Effect estimates and confidence intervals, from runs that are paired by seed.

Each seed gives one estimate of an effect, and a one-sample t-test is applied to those. Pooling the
variance over variants would have more power with few seeds, but is invalid for unequal variances.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from yolo4.studies.designs import Contrast, Variant

ALPHA = 0.05  # the significance level
POWER = 0.8
MAX_ADDITIONAL_SEEDS = 1000
HELPS, HURTS, NOT_SIGNIFICANT = "helps", "hurts", "not resolved"  # the verdicts


class EffectEstimate(NamedTuple):
    """The mean change in one metric. A value that needs more seeds to compute is NaN."""

    seeds: int  # the number of seeds that have an estimate
    change: float
    std: float  # the sample standard deviation over seeds

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds of the 95% confidence interval."""
        critical_value = stdtrit(self.seeds - 1, 1 - ALPHA / 2)
        margin = critical_value * self.std / max(self.seeds, 1) ** 0.5
        return self.change - margin, self.change + margin

    @property
    def p_value(self) -> float:
        """The two-sided p-value for the null hypothesis of no change."""
        if self.seeds < 2 or not self.change:
            return 1.0
        t_statistic = abs(self.change) * math.sqrt(self.seeds) / max(self.std, 1e-300)
        return float(2 * stdtr(self.seeds - 1, -t_statistic))

    def estimate_additional_seeds(self, contrast_count: int) -> float:
        """Return the additional seeds that reach POWER, if `change` and `std` are the true values.

        The result is NaN with fewer than two seeds, and infinity above MAX_ADDITIONAL_SEEDS.
        """
        if self.seeds < 2:
            return math.nan
        seed_counts = np.arange(self.seeds + 1, self.seeds + MAX_ADDITIONAL_SEEDS + 1)
        required_t = stdtrit(seed_counts - 1, 1 - ALPHA / contrast_count / 2) + ndtri(POWER)
        is_sufficient = abs(self.change) * np.sqrt(seed_counts) > required_t * self.std
        if not is_sufficient.any():
            return math.inf
        return float(seed_counts[is_sufficient][0] - self.seeds)


def estimate_effect(
    contrast: Contrast, scores_by_seed: Sequence[Mapping[Variant, float]]
) -> EffectEstimate:
    """Estimate `contrast` from each seed's scores. Variants without a score may be missing."""
    changes = []
    for scores in scores_by_seed:
        if weights := contrast.compute_weights(scores):
            change = math.fsum(weight * scores[variant] for variant, weight in weights.items())
            changes.append(round(change, 12))
    mean = float(np.mean(changes)) if changes else math.nan
    std = float(np.std(changes, ddof=1)) if len(changes) > 1 else math.nan
    return EffectEstimate(len(changes), mean, std)


def apply_holm_correction(estimates: Sequence[EffectEstimate]) -> list[str]:
    """Return each estimate's verdict, with a family-wise error rate of at most ALPHA."""
    verdicts = [NOT_SIGNIFICANT] * len(estimates)
    order = sorted(range(len(estimates)), key=lambda index: estimates[index].p_value)
    for rank, index in enumerate(order):
        if estimates[index].p_value > ALPHA / (len(estimates) - rank):
            break
        verdicts[index] = HELPS if estimates[index].change > 0 else HURTS
    return verdicts
