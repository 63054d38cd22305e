"""Loads a validated Config from YAML files and `key=value` overrides, and dumps it to YAML."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from yolo4.config.darknet_cfg import read_cfg, read_training_cfg
from yolo4.config.field_types import is_off
from yolo4.config.options import get_all_options
from yolo4.config.schema import DEFER_MODEL_CHECKS, Config
from yolo4.config.yaml_parser import parse_yaml, read_yaml
from yolo4.errors import UserError, suggest_closest_name
from yolo4.file_io import StrPath, get_resource_directory

Overrides = Mapping[str, Any] | Iterable[str]
MAX_EXTENDS_DEPTH = 32
RECIPE_DIRECTORY = get_resource_directory("configs")
PRETRAINED_KEYS = ("model.", "data.size", "data.resize")  # anchors are in input pixels
# Names that stand for downloaded weights wherever a model is expected, with their manifests.
PRETRAINED_WEIGHTS = {
    f"yolox-{size}-coco": f"yolox-{size}" for size in ("nano", "tiny", "s", "m", "l", "x")
}
PATH_KEYS = (
    "data.path",
    "data.cache_directory",
    "train.weights",
    "train.weights_cfg",
    "train.weights_names",
    "loss.teacher",
    "augment.style",
)


class SourcedValue(NamedTuple):
    """An unvalidated config value, with its source for error messages."""

    value: Any
    origin: str  # a file and line, or "override"


class _ConfigDumper(yaml.SafeDumper):
    """Writes sections and lists of strings in block style, and other lists in flow style."""

    def represent_list(self, items: Iterable[Any]) -> yaml.SequenceNode:
        flow_style = not any(isinstance(item, str | dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style)


_ConfigDumper.add_representer(list, _ConfigDumper.represent_list)


def load_config(
    source: StrPath, overrides: Overrides = (), pretrained: Config | None = None
) -> Config:
    """Load a config, apply `overrides`, and validate the result.

    Args:
        source: A YAML file, a Darknet .cfg, or the name of a built-in recipe.
        overrides: A dotted or nested mapping, or `key=value` strings.
        pretrained: The config of the weights to fine-tune. Its PRETRAINED_KEYS replace those of a
            built-in recipe. Without it, a config that sets `train.weights` skips the checks that
            depend on the architecture.

    Raises:
        UserError: If a file, key or value is invalid. The message names the file and line.
    """
    settings = _read_config_file(find_config(os.fspath(source)), ())
    if pretrained:
        settings = _apply_pretrained_values(settings, pretrained)
    settings |= parse_overrides(overrides)
    has_weights = "train.weights" in settings and not is_off(str(settings["train.weights"].value))
    return _validate_settings(settings, defer_model_checks=has_weights and not pretrained)


def select_pretrained_values(config: Config) -> dict[str, Any]:
    """Return the values that a fine-tuning run takes from its weights, by dotted key."""
    values = flatten_mapping(config.model_dump())
    return {key: value for key, value in values if key.startswith(PRETRAINED_KEYS)}


def load_cfg(path: Path) -> tuple[Config, int]:
    """Return the config and the class count of the Darknet .cfg at `path`."""
    cfg = read_cfg(path)
    return _validate_settings(_attach_origin(cfg.settings, str(path))), cfg.class_count


def override_config(config: Config, overrides: Overrides) -> Config:
    """Return a validated copy of `config` with `overrides` applied."""
    settings = _attach_origin(config.model_dump(), "config")
    return _validate_settings(settings | parse_overrides(overrides))


def check_overrides(
    overrides: Overrides, allowed_prefixes: tuple[str, ...], subject: str
) -> dict[str, Any]:
    """Validate `overrides` without the checks that depend on a model, and return them by key.

    Args:
        overrides: A dotted or nested mapping, or `key=value` strings.
        allowed_prefixes: The keys that may be set. One that ends in "." allows a section.
        subject: What the overrides apply to, for the error message, such as "an export".

    Raises:
        UserError: If a key is unknown or not allowed, or a value is invalid.
    """
    settings = parse_overrides(overrides)
    for key in settings:
        if not key.startswith(allowed_prefixes) and key in get_all_options():
            patterns = (f"{name}*" if name.endswith(".") else name for name in allowed_prefixes)
            raise UserError(
                f"{key} cannot be set for {subject}, which takes: {', '.join(patterns)}."
            )
    _validate_settings(settings, defer_model_checks=True)
    return {key: setting.value for key, setting in settings.items()}


def is_path_value(key: str, value: Any) -> bool:
    """Return whether `value` of `key` is a path, rather than off or the name of public weights."""
    is_text = isinstance(value, str) and value != "" and not is_off(value)
    return key in PATH_KEYS and is_text and value not in PRETRAINED_WEIGHTS


def make_paths_absolute(config: Config) -> Config:
    """Return a copy of `config` that does not depend on the working directory."""
    values = dict(flatten_mapping(config.model_dump()))
    paths = {}
    for key in PATH_KEYS:
        if not is_path_value(key, values[key]):
            continue
        try:
            paths[key] = Path(values[key]).expanduser().resolve()
        except RuntimeError as error:  # an unknown ~user, or a symbolic link loop
            raise UserError(f"{key} is {values[key]}: {str(error).rstrip('.')}.") from None
    return override_config(config, paths)


def dump_config(config: Config, changes_only: bool = False) -> str:
    """Return `config` as YAML. With `changes_only`, omit the values that equal their defaults."""
    values = config.model_dump(mode="json", exclude_defaults=changes_only)
    if config.train.weights:  # an omitted value would be read from the weights, not the defaults
        values["model"] = config.model.model_dump(mode="json")
        input_values = config.data.model_dump(mode="json", include={"size", "resize"})
        values["data"] = values.get("data", {}) | input_values
    return yaml.dump(values, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True, width=200)


def list_recipe_names() -> list[str]:
    """Return the sorted names of the built-in recipes."""
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml"))


def find_config(
    name: str, directory: Path = Path(), error_prefix: str = "", excluded_path: Path | None = None
) -> Path:
    """Return the file `name` in `directory`, or else the built-in recipe of that name.

    `excluded_path` never matches, so that a file can extend the recipe whose name it has.

    Raises:
        UserError: If neither exists. The message starts with `error_prefix`.
    """
    path = directory / Path(name).expanduser()
    if path.is_file() and path.resolve() != excluded_path:
        return path
    recipe = name.removesuffix(".yaml")
    recipe_names = list_recipe_names()
    if recipe in recipe_names:
        return RECIPE_DIRECTORY / f"{recipe}.yaml"
    raise UserError(
        f"{error_prefix}{name} is neither a config file nor a recipe ({', '.join(recipe_names)})."
        + suggest_closest_name(name, recipe_names)
    )


def get_file_values(
    path: Path, values: Mapping[str, Any], lines: Mapping[str, int], parent_key: str = ""
) -> dict[str, SourcedValue]:
    """Flatten the `values` of a YAML file, and attach the file and line to each.

    Args:
        path: The file. Values of PATH_KEYS are resolved against its directory.
        values: The mapping that the file has at `parent_key`.
        lines: The file's line numbers, by dotted key.
        parent_key: The dotted key of `values` in the file, or "" for the top level.
    """
    settings = {}
    for key, value in flatten_mapping(values):
        if is_path_value(key, value):
            value = str(path.parent / Path(value).expanduser())
        line = lines.get(f"{parent_key}.{key}" if parent_key else key)
        settings[key] = SourcedValue(value, f"{path}, line {line}" if line else str(path))
    return settings


def merge_overrides(*groups: Overrides) -> dict[str, Any]:
    """Return the values of all `groups` by dotted key. Later groups take precedence."""
    return {
        key: setting.value for group in groups for key, setting in parse_overrides(group).items()
    }


def parse_overrides(overrides: Overrides) -> dict[str, SourcedValue]:
    """Return the unvalidated values of `overrides` by dotted key.

    Raises:
        UserError: If a string is not `key=value`, or its list or mapping is invalid YAML.
    """
    if isinstance(overrides, Mapping):
        return _attach_origin(overrides, "override")
    if isinstance(overrides, str):
        overrides = [overrides]
    settings: dict[str, SourcedValue] = {}
    for text in overrides:
        key, separator, value = (part.strip() for part in text.partition("="))
        if not separator:
            raise UserError(f"{text}: expected key=value, such as train.epochs=50.")
        settings |= parse_overrides({key: _parse_value(key, value)})
    return settings


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the (dotted key, value) pairs of a nested mapping. A Path becomes a string."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, Path) else value


def _read_config_file(path: Path, child_paths: tuple[Path, ...]) -> dict[str, SourcedValue]:
    """Read `path` and the files that it extends. `child_paths` are the files that extend it."""
    if path.resolve() in child_paths or len(child_paths) > MAX_EXTENDS_DEPTH:
        raise UserError(f"{path}: `extends` has a cycle, or exceeds {MAX_EXTENDS_DEPTH} files.")
    if path.suffix.lower() == ".cfg":
        return _attach_origin(read_training_cfg(path), str(path))
    document = read_yaml(path)
    settings = get_file_values(path, document.value, document.lines)
    if base := settings.pop("extends", None):
        base_path = find_config(str(base.value), path.parent, f"{base.origin}: ", path.resolve())
        return _read_config_file(base_path, (*child_paths, path.resolve())) | settings
    return settings


def _apply_pretrained_values(
    settings: dict[str, SourcedValue], pretrained: Config
) -> dict[str, SourcedValue]:
    """Replace a built-in recipe's PRETRAINED_KEYS. The user's own files take precedence."""
    settings = {
        key: setting
        for key, setting in settings.items()
        if not (
            key.startswith(PRETRAINED_KEYS) and setting.origin.startswith(str(RECIPE_DIRECTORY))
        )
    }
    if "model.layers" in settings and settings["model.layers"].value:
        return settings
    return _attach_origin(select_pretrained_values(pretrained), "the weights") | settings


def _parse_value(key: str, text: str) -> Any:
    if not text.startswith(("[", "{")):
        return text
    return parse_yaml(text, lambda _: f"override: {key}").value


def _attach_origin(values: Mapping[str, Any], origin: str) -> dict[str, SourcedValue]:
    return {
        key: value if isinstance(value, SourcedValue) else SourcedValue(value, origin)
        for key, value in flatten_mapping(values)
    }


def _validate_settings(
    settings: dict[str, SourcedValue], defer_model_checks: bool = False
) -> Config:
    context = DEFER_MODEL_CHECKS if defer_model_checks else None
    try:
        return Config.model_validate(_unflatten_settings(settings), context=context)
    except ValidationError as validation_error:
        first_error = validation_error.errors()[0]
    options = get_all_options()
    location = ".".join(map(str, first_error["loc"]))
    for key, (value, origin) in settings.items():
        if key in options and f"{location}.".startswith(f"{key}."):
            raise UserError(
                f"{origin}: {key} is {reprlib.repr(value)}; expected {options[key].expects}."
            )
    raise UserError(f"{first_error['msg'].removeprefix('Value error, ')}.")


def _unflatten_settings(settings: dict[str, SourcedValue]) -> dict[str, Any]:
    """Return the values as a nested mapping, or raise a UserError for an unknown key."""
    options = get_all_options()
    tree: dict[str, Any] = {}
    for key, (value, origin) in settings.items():
        if key not in options:
            child_keys = [name for name in options if name.startswith(f"{key}.")]
            if child_keys and value == "":  # an empty section
                continue
            if child_keys:
                raise UserError(
                    f"{origin}: {key} is a section. Set its keys, such as {child_keys[0]}."
                )
            raise UserError(f"{origin}: unknown key {key}.{_suggest_key(key)}")
        *sections, name = key.split(".")
        subtree = tree
        for section in sections:
            subtree = subtree.setdefault(section, {})
        subtree[name] = value
    return tree


def _suggest_key(key: str) -> str:
    """Prefer the same name in another section, an error as common as a misspelling."""
    name = key.rpartition(".")[2]
    same_name_keys = [other for other in get_all_options() if other.rpartition(".")[2] == name]
    return (
        suggest_closest_name(key, same_name_keys)
        or suggest_closest_name(key, get_all_options())
        or " See `yolo4 options`."
    )
