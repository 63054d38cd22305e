"""The parts that ablation and tuning files share: a base config, and overrides of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import Field, ValidationError

from yolo4.config.field_types import is_off
from yolo4.config.loading import (
    Overrides,
    SourcedValue,
    find_config,
    get_file_values,
    load_config,
    make_paths_absolute,
    parse_overrides,
)
from yolo4.config.misreadings import check_misread_values
from yolo4.config.schema import BaseConfig, Config
from yolo4.config.yaml_parser import YamlDocument
from yolo4.errors import UserError, suggest_closest_name
from yolo4.file_io import StrPath
from yolo4.version import VERSION

MAX_RUNS = 10_000
# Every run of a study has the same values of these keys. Otherwise the validation images would
# differ, or the runs could not be paired by seed.
FIXED_KEYS = (
    "seed",
    "device",
    "data.path",
    "data.generate",
    "data.val_fraction",
    "data.split_seed",
    "data.split_by",
)
_TRAINING_LENGTH_KEYS = ("train.epochs", "train.minutes")


class ExperimentSpec(BaseConfig):
    """The keys that both kinds of file have."""

    base: str = "small"
    set: dict[str, Any] = {}  # noqa: RUF012
    threads: Annotated[int, Field(ge=1, le=1024)] = 1  # per run on a CPU


SpecT = TypeVar("SpecT", bound=ExperimentSpec)


class ParsedSpec(NamedTuple, Generic[SpecT]):
    """A validated file, with the command line's overrides and the locations for error messages."""

    path: Path
    line_numbers: dict[str, int]  # by dotted key
    spec: SpecT
    base_path: Path
    common_values: dict[str, SourcedValue]  # for every run: the file's `set`, then the overrides
    override_values: dict[str, SourcedValue]

    def get_location(self, *keys: str) -> str:
        """Return the file and line of a nested key."""
        return _format_location(self.path, self.line_numbers.get(".".join(keys)))

    def attach_locations(self, values: Mapping[str, Any], *keys: str) -> dict[str, SourcedValue]:
        """Return `values`, which the file has under the nested `keys`, with their locations."""
        return get_file_values(self.path, values, self.line_numbers, ".".join(keys))


def parse_spec(
    path: Path,
    document: YamlDocument,
    schema: type[SpecT],
    data: StrPath | None,
    overrides: Overrides,
) -> ParsedSpec[SpecT]:
    """Validate an ablation or tuning file.

    Args:
        path: The file, for error messages and relative paths.
        document: Its content.
        schema: The class that defines its keys.
        data: The data set, which overrides `data.path`.
        overrides: Keys of `schema`, such as seeds=5, or config keys for every run.

    Raises:
        UserError: A key is unknown, a value is invalid, or the base config does not exist.
    """
    override_values = parse_overrides(overrides)
    if data:
        override_values |= parse_overrides({"data.path": Path(data)})
    spec_keys = override_values.keys() & schema.model_fields
    spec_overrides = {key: override_values.pop(key).value for key in spec_keys}
    spec = _validate_spec(path, document, schema, spec_overrides)

    common_values = get_file_values(path, spec.set, document.lines, "set")
    length_keys = override_values.keys() & _TRAINING_LENGTH_KEYS
    if any(not is_off(str(override_values[key].value)) for key in length_keys):
        # A training length on the command line replaces both limits of the files.
        common_values |= parse_overrides({"train.epochs": "auto", "train.minutes": None})
    base_directory = Path() if "base" in spec_overrides else path.parent
    base_path = find_config(spec.base, base_directory, f"{path}: base: ")
    return ParsedSpec(
        path, document.lines, spec, base_path, common_values | override_values, override_values
    )


@dataclass(frozen=True)
class ConfigResolver:
    """Builds each run's config from the base config."""

    parsed: ParsedSpec
    trust_code: bool = False  # for train.weights and loss.teacher
    release: str = VERSION  # the release that created the study, whose defaults apply
    _pretrained_configs: dict[tuple, Config] = field(default_factory=dict)  # a cache, by file
    _checked_teachers: set[str] = field(default_factory=set)

    def resolve(self, changes: Mapping[str, Any]) -> Config:
        """Return the base config with the common values and `changes`, by dotted key.

        Raises:
            UserError: The config is invalid or names no data.
        """
        values = self.parsed.common_values | parse_overrides(changes)
        config = load_config(self.parsed.base_path, values)
        check_misread_values(config)
        if not (config.data.path or config.data.generate):
            raise UserError("No data to train on. Specify --data.")
        if config.train.weights:  # the weights determine the model's architecture
            config = load_config(self.parsed.base_path, values, self._load_pretrained(config))
        if config.loss.teacher and config.loss.teacher not in self._checked_teachers:
            from yolo4.training.teacher import check_teacher_is_trusted

            check_teacher_is_trusted(config.loss, self.trust_code)
            self._checked_teachers.add(config.loss.teacher)
        if self.release != VERSION:
            # Imported here, so that an invalid file is reported without importing torch.
            from yolo4.serialization.migrations import apply_release_defaults

            config = apply_release_defaults(config, self.release)
        return make_paths_absolute(config)

    def _load_pretrained(self, config: Config) -> Config:
        from yolo4.serialization.migrations import migrate_pretrained_config
        from yolo4.training.finetune import load_pretrained_model

        files = (config.train.weights, config.train.weights_cfg)
        if files not in self._pretrained_configs:
            model = load_pretrained_model(config, self.trust_code)
            assert model is not None
            self._pretrained_configs[files] = model.config
        return migrate_pretrained_config(self._pretrained_configs[files], config, self.release)


def _validate_spec(
    path: Path, document: YamlDocument, schema: type[SpecT], overrides: dict[str, Any]
) -> SpecT:
    file_values = {key: value for key, value in document.value.items() if value != ""}
    try:
        return schema.model_validate(file_values | overrides)
    except ValidationError as failure:
        error = failure.errors()[0]
    key, *nested_keys = map(str, error["loc"])
    line = document.lines.get(key)
    if nested_keys:
        line = document.lines.get(f"{key}.{nested_keys[0]}") or line
    location = "override" if key in overrides else _format_location(path, line)
    if error["type"] == "extra_forbidden" and not nested_keys:
        hint = suggest_closest_name(key, schema.model_fields)
        hint = hint or f" Expected one of: {', '.join(schema.model_fields)}."
        raise UserError(f"{location}: unknown key {key}.{hint}")
    cause = error["msg"].removeprefix("Value error, ")
    raise UserError(f"{location}: {key}: {cause[0].lower()}{cause[1:]}.")


def _format_location(path: Path, line: int | None) -> str:
    return f"{path}, line {line}" if line else str(path)
