import math

import numpy as np
import pytest
from scipy import stats

from yolo4.studies.designs import Variant, make_design
from yolo4.studies.statistics import (
    HELPS,
    NOT_SIGNIFICANT,
    EffectEstimate,
    apply_holm_correction,
    estimate_effect,
)

FACTORS = list("abcde")
ROWS = [Variant(row) for row in ("", "a", "ab", "cd", "abcde")]
DESIGN_NAMES = ["add_one", "leave_one_out", "cumulative", "grid", "rows", "screening"]
SIMULATION_COUNT = 1500


def simulate_study(design, effects, rng, seed_count=3):
    """Return the estimated and the true effects, with a random offset for each seed.

    The variants' standard deviations differ by up to a factor of ten.
    """
    true_scores = {
        variant: sum(effects[FACTORS.index(factor)] for factor in variant)
        for variant in design.variants
    }
    stds = 0.002 * 10 ** np.linspace(0, 1, len(true_scores))
    scores_by_seed = [
        dict(zip(true_scores, rng.normal([*true_scores.values()], stds) + offset, strict=True))
        for offset in rng.normal(0.5, 0.02, seed_count)
    ]
    true_effects = [
        np.mean([true_scores[variant] for variant in contrast.on])
        - np.mean([true_scores[variant] for variant in contrast.off])
        for contrast in design.contrasts
    ]
    estimates = [estimate_effect(contrast, scores_by_seed) for contrast in design.contrasts]
    return estimates, true_effects


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGN_NAMES)
def test_interval_coverage_and_family_wise_error_rate_are_nominal(name):
    design = make_design(name, FACTORS, ROWS)
    rng = np.random.default_rng(0)
    is_covered = []
    has_false_positive = []
    for _ in range(SIMULATION_COUNT):
        estimates, true_effects = simulate_study(design, rng.normal(0, 0.02, 5), rng)
        for estimate, true_effect in zip(estimates, true_effects, strict=True):
            low, high = estimate.interval
            is_covered.append(low <= true_effect <= high)
        null_estimates, _ = simulate_study(design, [0] * 5, rng)
        has_false_positive.append(set(apply_holm_correction(null_estimates)) != {NOT_SIGNIFICANT})
    assert 0.93 <= np.mean(is_covered) <= 0.97
    assert np.mean(has_false_positive) <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / SIMULATION_COUNT)


def test_estimate_equals_scipy_paired_t_test():
    (contrast,) = make_design("add_one", ["a"]).contrasts
    on_scores, off_scores = np.random.default_rng(0).normal([[0.52], [0.5]], 0.01, (2, 5))
    scores_by_seed = [
        {Variant("a"): on, Variant(): off} for on, off in zip(on_scores, off_scores, strict=True)
    ]
    actual = estimate_effect(contrast, scores_by_seed)
    expected = stats.ttest_rel(on_scores, off_scores)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_significance_requires_several_seeds_and_a_change():
    assert apply_holm_correction([EffectEstimate(1, 0.5, math.nan)]) == [NOT_SIGNIFICANT]
    estimates = [EffectEstimate(3, 0.5, 0.01), EffectEstimate(3, 0, 0)]
    assert apply_holm_correction(estimates) == [HELPS, NOT_SIGNIFICANT]


def test_recommended_seed_count_gives_80_percent_power():
    additional_count = EffectEstimate(3, 0.01, 0.01).estimate_additional_seeds(contrast_count=4)
    changes = np.random.default_rng(0).normal(0.01, 0.01, (4000, 3 + int(additional_count)))
    assert 0.77 < (stats.ttest_1samp(changes, 0, axis=1).pvalue < 0.05 / 4).mean() < 0.87
