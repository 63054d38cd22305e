import math

import numpy as np
import pytest

from yolo4.studies.designs import make_design
from yolo4.studies.statistics import estimate_effect


@pytest.mark.parametrize("factor_count", range(1, 24))
def test_screening_design_is_orthogonal_and_balanced(factor_count):
    factors = list(map(str, range(factor_count)))
    variants = make_design("screening", factors).variants
    signs = np.array([[1 if name in variant else -1 for name in factors] for variant in variants])
    assert (signs.T @ signs == len(variants) * np.eye(factor_count)).all()
    assert not signs.sum(0).any()
    assert len(variants) <= factor_count // 4 * 4 + 4


@pytest.mark.parametrize(("name", "expected"), [("grid", 1.0), ("screening", math.nan)])
def test_missing_variant_leaves_a_grid_identifiable_but_not_a_saturated_design(name, expected):
    design = make_design(name, ["a", "b", "c"])
    scores = {variant: ("a" in variant) + 10.0 * ("b" in variant) for variant in design.variants}
    del scores[design.variants[-1]]
    actual = estimate_effect(design.contrasts[0], [scores]).change
    assert actual == pytest.approx(expected, nan_ok=True)
