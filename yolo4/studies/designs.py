"""Experiment designs: the combinations of factors to train, and the contrasts between them."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

DesignName = Literal["add_one", "leave_one_out", "cumulative", "grid", "rows", "screening"]
Variant = frozenset[str]  # the names of the enabled factors
# The generator rows of Plackett and Burman (1946). A design consists of all cyclic shifts of one
# generator, and a row with every factor off.
_PLACKETT_BURMAN_GENERATORS = (
    "++-",
    "+++-+--",
    "++-+++---+-",
    "++++-+-++--+---",
    "++--++++-+-+----++-",
    "+++++-+-++--++--+-+----",
)
MAX_FACTORS = {"grid": 10, "screening": len(_PLACKETT_BURMAN_GENERATORS[-1])}


class Contrast(NamedTuple):
    """An effect: the mean score of the `on` variants minus that of the `off` variants."""

    name: str
    on: tuple[Variant, ...]
    off: tuple[Variant, ...]

    def compute_weights(self, available: Container[Variant]) -> dict[Variant, float] | None:
        """Return the coefficient of each available variant's score in the effect.

        The result is None if the effect is not identifiable from the available variants.
        """
        on = [variant for variant in self.on if variant in available]
        off = [variant for variant in self.off if variant in available]
        if not (on and off):
            return None
        variants = on + off
        if len(variants) == len(self.on) + len(self.off):
            return dict.fromkeys(on, 1 / len(on)) | dict.fromkeys(off, -1 / len(off))

        # Missing variants unbalance the design, so least squares adjusts for the other factors.
        other_factors = sorted(frozenset().union(*variants) - {self.name})
        design_matrix = np.array(
            [
                [self.name in variant, True, *(factor in variant for factor in other_factors)]
                for variant in variants
            ],
            float,
        )
        weights = np.linalg.pinv(design_matrix)[0]
        is_identifiable = np.allclose(weights @ design_matrix, np.eye(design_matrix.shape[1])[0])
        return dict(zip(variants, weights.tolist(), strict=True)) if is_identifiable else None


class ExperimentDesign(NamedTuple):
    """The variants to train with each seed, and the contrasts to estimate from them."""

    variants: list[Variant]
    contrasts: list[Contrast]

    @property
    def reference(self) -> Variant:
        """The variant that reports compare the others with."""
        return self.variants[0]


def make_design(
    name: DesignName, factors: list[str], rows: Sequence[Variant] = ()
) -> ExperimentDesign:
    """Build the design `name` for `factors`. Only the design `rows` uses the `rows` argument."""
    baseline = Variant()
    all_enabled = Variant(factors)
    match name:
        case "add_one":
            pairs = [(factor, Variant([factor]), baseline) for factor in factors]
        case "leave_one_out":
            pairs = [(factor, all_enabled, all_enabled - {factor}) for factor in factors]
        case "cumulative":
            pairs = [
                (factor, Variant(factors[: index + 1]), Variant(factors[:index]))
                for index, factor in enumerate(factors)
            ]
        case "rows":
            pairs = [(describe_variant(row, factors), row, rows[0]) for row in rows[1:]]
        case "grid":
            levels = itertools.product((False, True), repeat=len(factors))
            return _make_factorial_design(factors, levels)
        case "screening":
            return _make_factorial_design(factors, _make_plackett_burman_rows(len(factors)))

    variants = []
    for _, on, off in pairs:  # the reference comes first
        variants += [on, off] if name == "leave_one_out" else [off, on]
    contrasts = [Contrast(contrast_name, (on,), (off,)) for contrast_name, on, off in pairs]
    return ExperimentDesign(list(dict.fromkeys(variants)), contrasts)


def describe_variant(variant: Variant, factors: Iterable[str]) -> str:
    """Return the names of the enabled factors, in the order of `factors`."""
    return " + ".join(factor for factor in factors if factor in variant) or "baseline"


def _make_plackett_burman_rows(factor_count: int) -> list[list[bool]]:
    signs = next(row for row in _PLACKETT_BURMAN_GENERATORS if len(row) >= factor_count)
    generator = [sign == "+" for sign in signs]
    shifted_rows = [generator[shift:] + generator[:shift] for shift in range(len(generator))]
    return [[False] * len(generator), *shifted_rows]


def _make_factorial_design(factors: list[str], rows: Iterable[Iterable[bool]]) -> ExperimentDesign:
    variants = list(dict.fromkeys(Variant(itertools.compress(factors, row)) for row in rows))
    contrasts = [
        Contrast(
            factor,
            on=tuple(variant for variant in variants if factor in variant),
            off=tuple(variant for variant in variants if factor not in variant),
        )
        for factor in factors
    ]
    return ExperimentDesign(variants, contrasts)
