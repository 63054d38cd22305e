"""Reads and validates a tuning file: a base config, and the ranges to search."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from yolo4.config.loading import RECIPE_DIRECTORY, Overrides, SourcedValue, find_config
from yolo4.config.options import get_all_options
from yolo4.config.schema import BaseConfig, Config
from yolo4.config.yaml_parser import YamlDocument, read_yaml
from yolo4.errors import UserError
from yolo4.file_io import StrPath
from yolo4.studies.spec import (
    FIXED_KEYS,
    MAX_RUNS,
    ConfigResolver,
    ExperimentSpec,
    ParsedSpec,
    parse_spec,
)

DEFAULT_RANGES_FILE = RECIPE_DIRECTORY / "tuning" / "default.yaml"


class Bounds(BaseConfig):
    """An inclusive numeric range. With `log`, it is sampled on a logarithmic scale."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not (0 if self.log else -math.inf) < self.low < self.high:
            raise ValueError("`low` must be less than `high`, and positive if `log` is set")
        return self


class TuningSpec(ExperimentSpec):
    """The schema of a tuning file."""

    trials: Annotated[int, Field(ge=1, le=MAX_RUNS)] = 30
    sampler: Literal["tpe", "evolution", "random"] = "tpe"
    prune: bool = True
    ranges: Annotated[
        dict[str, Bounds | Annotated[list[str], Field(min_length=2)]], Field(min_length=1)
    ]


class ParameterRange(NamedTuple):
    """The values to search for one config key."""

    values: Bounds | list[str]
    is_integer: bool
    location: str  # the file and line, for error messages


@dataclass(frozen=True)
class SearchSpace:
    """A validated tuning file."""

    name: str
    spec: TuningSpec
    ranges: dict[str, ParameterRange]  # by dotted key
    resolver: ConfigResolver

    def with_release(self, release: str) -> Self:
        """Return a copy whose configs have the defaults of `release`."""
        return replace(self, resolver=replace(self.resolver, release=release))

    def build_config(self, values: dict[str, Any]) -> Config:
        """Return the base config with a trial's `values`. Raise UserError if it is invalid."""
        return self.resolver.resolve(
            {key: SourcedValue(value, self.ranges[key].location) for key, value in values.items()}
        )

    def iterate_boundary_configs(self) -> Iterator[Config]:
        """Yield the base config with each choice and each bound of each range, one at a time."""
        for key, parameter_range in self.ranges.items():
            values = parameter_range.values
            for value in values if isinstance(values, list) else (values.low, values.high):
                yield self.build_config({key: value})


def read_search_space(
    name: StrPath, data: StrPath | None = None, overrides: Overrides = (), trust_code: bool = False
) -> SearchSpace:
    """Read and validate a search space.

    Args:
        name: A tuning file, a config file or a recipe. The last two get the default ranges,
            except for the keys in `overrides`.
        data: The data set, which overrides `data.path`.
        overrides: Keys of the tuning file, such as trials=40, or config keys for every trial.

    Raises:
        UserError: The file does not exist or is invalid.
    """
    path = find_config(os.fspath(name))
    document = YamlDocument({}, {}) if path.suffix.lower() == ".cfg" else read_yaml(path)
    uses_default_ranges = document.value.keys().isdisjoint(TuningSpec.model_fields)
    if uses_default_ranges:
        values = read_yaml(DEFAULT_RANGES_FILE).value | {"base": str(path.absolute())}
        document = YamlDocument(values, {})
    parsed = parse_spec(path, document, TuningSpec, data, overrides)
    ranges = {
        key: _read_range(parsed, key)
        for key in parsed.spec.ranges
        if not (uses_default_ranges and key in parsed.override_values)
    }
    return SearchSpace(path.stem, parsed.spec, ranges, ConfigResolver(parsed, trust_code))


def _read_range(parsed: ParsedSpec[TuningSpec], key: str) -> ParameterRange:
    location = parsed.get_location("ranges", key)
    if key in FIXED_KEYS or key in parsed.override_values:
        raise UserError(f"{location}: {key} is fixed for all trials, so it cannot be searched.")
    return ParameterRange(parsed.spec.ranges[key], _is_integer_option(key), location)


def _is_integer_option(key: str) -> bool:
    if key not in get_all_options():  # reported when a config is built
        return False
    *section_names, name = key.split(".")
    section: Any = Config
    for section_name in section_names:
        section = section.model_fields[section_name].annotation
    schema = section.model_json_schema()["properties"][name]
    return any(member.get("type") == "integer" for member in schema.get("anyOf", [schema]))
