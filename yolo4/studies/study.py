"""Reads and validates an ablation study's file."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field

from yolo4.config.field_types import Seed
from yolo4.config.loading import RECIPE_DIRECTORY, Overrides, SourcedValue
from yolo4.config.schema import BaseConfig, Config
from yolo4.config.yaml_parser import read_yaml
from yolo4.errors import UserError, suggest_closest_name
from yolo4.file_io import StrPath
from yolo4.log import log_warning
from yolo4.studies.designs import (
    MAX_FACTORS,
    DesignName,
    ExperimentDesign,
    Variant,
    describe_variant,
    make_design,
)
from yolo4.studies.spec import (
    FIXED_KEYS,
    MAX_RUNS,
    ConfigResolver,
    ExperimentSpec,
    ParsedSpec,
    parse_spec,
)

BUILTIN_STUDY_DIRECTORY = RECIPE_DIRECTORY / "studies"


class DesignRow(BaseConfig):
    """An item of `rows`: the enabled factors, and a paper's metrics for them in percent."""

    on: list[str] = []  # noqa: RUF012
    published: dict[str, float] = {}  # noqa: RUF012


def _normalize_row(value: Any) -> Any:
    row = value if isinstance(value, dict) else {"on": value}
    names = row.get("on", [])
    if isinstance(names, str):
        names = [names]
    return row | {"on": [] if names in ([""], ["baseline"]) else names}


def _normalize_design_name(value: Any) -> Any:
    name = str(value).lower().replace("-", "_").replace(" ", "_")
    return {"full_grid": "grid", "plackett_burman": "screening"}.get(name, name)


def _split_seed_list(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) and "," in value else value


class AblationSpec(ExperimentSpec):
    """The schema of an ablation study's file."""

    design: Annotated[DesignName, BeforeValidator(_normalize_design_name)] = "add_one"
    seeds: Annotated[
        Annotated[int, Field(ge=1, le=MAX_RUNS)] | Annotated[list[Seed], Field(min_length=1)],
        BeforeValidator(_split_seed_list),
    ] = 5
    factors: Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=200)]
    rows: list[Annotated[DesignRow, BeforeValidator(_normalize_row)]] = []  # noqa: RUF012


class Factor(NamedTuple):
    """The config values, by dotted key, that enable a factor and that disable it."""

    on: dict[str, SourcedValue]
    off: dict[str, SourcedValue]


@dataclass(frozen=True)
class AblationStudy:
    """A validated ablation study."""

    name: str
    design_name: DesignName
    design: ExperimentDesign
    factors: dict[str, Factor]
    seeds: list[int]
    thread_count: int
    published_metrics: dict[Variant, dict[str, float]]  # in percent
    resolver: ConfigResolver

    def with_release(self, release: str) -> Self:
        """Return a copy whose configs have the defaults of `release`."""
        return replace(self, resolver=replace(self.resolver, release=release))

    def describe_variant(self, variant: Variant) -> str:
        """Return the names of the enabled factors, in the file's order."""
        return describe_variant(variant, self.factors)

    def build_config(self, variant: Variant) -> Config:
        """Return the config of `variant`.

        Raises:
            UserError: The config is invalid, or two enabled factors set one key to different
                values. In a cumulative study, the later factor wins instead.
        """
        values: dict[str, SourcedValue] = {}
        for factor in self.factors.values():
            values |= factor.off
        factor_names_by_key: dict[str, str] = {}
        for name, factor in self.factors.items():
            if name not in variant:
                continue
            for key, setting in factor.on.items():
                has_conflict = key in factor_names_by_key and values[key].value != setting.value
                if has_conflict and self.design_name != "cumulative":
                    raise UserError(
                        f"{setting.origin}: {factor_names_by_key[key]} and {name} both set {key}, "
                        "so they cannot be enabled together. Use design: add_one, or rows."
                    )
                values[key] = setting
                factor_names_by_key[key] = name
        try:
            return self.resolver.resolve(values)
        except UserError as error:
            context = f" (in the variant {self.describe_variant(variant)})" if variant else ""
            raise UserError(f"{error}{context}") from None


def list_study_names() -> list[str]:
    """Return the names of the built-in studies."""
    return sorted(path.stem for path in BUILTIN_STUDY_DIRECTORY.glob("*.yaml"))


def read_study(
    name: StrPath, data: StrPath | None = None, overrides: Overrides = (), trust_code: bool = False
) -> AblationStudy:
    """Read and validate an ablation study.

    Args:
        name: A YAML file, or the name of a built-in study.
        data: The data set, which overrides `data.path`.
        overrides: Keys of the file, such as seeds=5, or config keys for every run.

    Raises:
        UserError: The file does not exist or is invalid.
    """
    path = _find_study_file(name)
    parsed = parse_spec(path, read_yaml(path), AblationSpec, data, overrides)
    spec = parsed.spec
    factors = {name: _read_factor(parsed, name) for name in spec.factors}
    _check_off_values_agree(factors)

    design_name = "rows" if spec.rows and "design" not in spec.model_fields_set else spec.design
    max_factors = MAX_FACTORS.get(design_name)
    if max_factors and len(factors) > max_factors:
        raise UserError(
            f"{parsed.get_location('factors')}: the design {design_name} supports at most "
            f"{max_factors} factors, and there are {len(factors)}."
        )
    rows = _read_rows(parsed, design_name)
    design = make_design(design_name, list(factors), list(rows))

    resolver = ConfigResolver(parsed, trust_code)
    seeds = _read_seeds(parsed, first_seed=resolver.resolve({}).seed)
    run_count = len(seeds) * len(design.variants)
    if run_count > MAX_RUNS:
        raise UserError(f"{path}: {run_count:,} runs exceed the limit of {MAX_RUNS:,} per study.")
    return AblationStudy(
        path.stem, design_name, design, factors, seeds, spec.threads, rows, resolver
    )


def _find_study_file(name: StrPath) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    builtin_name = str(name).removesuffix(".yaml")
    builtin_names = list_study_names()
    if builtin_name not in builtin_names:
        raise UserError(
            f"{name} is neither a file nor a built-in study ({', '.join(builtin_names)})."
            + suggest_closest_name(builtin_name, builtin_names)
        )
    return BUILTIN_STUDY_DIRECTORY / f"{builtin_name}.yaml"


def _read_factor(parsed: ParsedSpec[AblationSpec], name: str) -> Factor:
    """Read either a mapping with `on` and `off`, or only the values that enable the factor."""
    values = parsed.spec.factors[name]
    location = parsed.get_location("factors", name)
    if not (re.fullmatch(r"\S.{0,59}", name) and name.isprintable()) or name == "baseline":
        raise UserError(
            f"{location}: a factor's name must be one line of at most 60 characters, "
            "other than `baseline`."
        )
    if values.keys() <= {"on", "off"}:
        on_values = values.get("on") or {}
        off_values = values.get("off") or {}
        if not (isinstance(on_values, dict) and isinstance(off_values, dict)):
            raise UserError(
                f"{location}: `on` and `off` must be mappings, such as {{augment.mosaic: 1}}."
            )
        factor = Factor(
            on=parsed.attach_locations(on_values, "factors", name, "on"),
            off=parsed.attach_locations(off_values, "factors", name, "off"),
        )
    else:
        factor = Factor(on=parsed.attach_locations(values, "factors", name), off={})
    if factor.off.keys() - factor.on.keys():
        raise UserError(f"{location}: every key in `off` must also be in `on`.")
    for key, setting in factor.on.items():
        if key in FIXED_KEYS:
            raise UserError(
                f"{setting.origin}: {key} must be the same for all variants. Move it to `set`."
            )
        if key in parsed.override_values:
            log_warning(
                f"the factor {name} sets {key}, so the override applies only to variants in which "
                "the factor does not set it."
            )
    return factor


def _check_off_values_agree(factors: dict[str, Factor]) -> None:
    first_settings: dict[str, SourcedValue] = {}
    for factor in factors.values():
        for key, setting in factor.off.items():
            first = first_settings.setdefault(key, setting)
            if first.value != setting.value:
                raise UserError(
                    f"{setting.origin}: {key} has a different `off` value at {first.origin}."
                )


def _read_rows(
    parsed: ParsedSpec[AblationSpec], design_name: DesignName
) -> dict[Variant, dict[str, float]]:
    """Return each row's variant with its published metrics."""
    spec = parsed.spec
    location = parsed.get_location("rows")
    rows = {Variant(row.on): row.published for row in spec.rows}
    if (design_name == "rows") != bool(rows) or len(rows) == 1 or len(rows) < len(spec.rows):
        raise UserError(
            f"{location}: `design: rows` requires two or more distinct `rows`, "
            "and other designs accept none."
        )
    if unknown_names := frozenset().union(*rows) - spec.factors.keys():
        name = min(unknown_names)
        raise UserError(
            f"{location}: {name} is not a factor.{suggest_closest_name(name, spec.factors)}"
        )
    return rows


def _read_seeds(parsed: ParsedSpec[AblationSpec], first_seed: int) -> list[int]:
    seeds = parsed.spec.seeds
    if isinstance(seeds, int):
        seeds = list(range(first_seed, first_seed + seeds))
    if len(set(seeds)) < len(seeds) or max(seeds) >= 2**32:
        raise UserError(f"{parsed.get_location('seeds')}: seeds must be distinct and below 2^32.")
    return seeds
