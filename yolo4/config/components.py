"""Users' own components, which a config names by import path: `package.module:Name`."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from yolo4.config.field_types import is_import_path
from yolo4.config.loading import PATH_KEYS, flatten_mapping
from yolo4.config.schema import BaseConfig, Config
from yolo4.errors import UserError, summarize_error

Component = TypeVar("Component")
CodeTrust = bool | Config  # a config trusts only the components that it names itself


def import_component(import_path: str) -> Any:
    """Return the class or function at `import_path`, from sys.path or the working directory.

    Raises:
        UserError: If the import fails, or its result is not callable.
    """
    if os.getcwd() not in sys.path:  # noqa: PTH109
        sys.path.append(os.getcwd())  # noqa: PTH109
    try:
        component = pkgutil.resolve_name(import_path)
    except Exception as error:  # a user's module may raise anything
        raise UserError(
            f"{import_path} cannot be imported: {type(error).__name__}: {summarize_error(error)}."
        ) from None
    if not callable(component):
        raise UserError(
            f"{import_path} is a {type(component).__name__}; expected a class or a function."
        )
    return component


def get_component(
    name: str, built_ins: Mapping[str, Component], base_class: type | None = None
) -> Component:
    """Return the entry `name` of `built_ins`, or import `name` if it is an import path.

    Raises:
        UserError: If the import fails, or its result is not a subclass of `base_class`.
    """
    if not is_import_path(name):
        return built_ins[name]
    component: Any = import_component(name)
    if base_class and not (isinstance(component, type) and issubclass(component, base_class)):
        raise UserError(f"{name} is not a subclass of yolo4.models.{base_class.__name__}.")
    return cast(Component, component)


def import_callable(import_path: str) -> Any:
    """Return the function at `import_path`, or an instance of the class there."""
    component = import_component(import_path)
    return component() if isinstance(component, type) else component


def list_import_paths(config: BaseConfig, prefix: str = "") -> list[str]:
    """Return "key=import path" for each one in `config`, a section at `prefix`. It imports none."""
    return [
        f"{key}={text}"
        for key, value in flatten_mapping(config.model_dump(mode="json"), prefix)
        if key not in PATH_KEYS
        for text in _iterate_strings(value)
        if is_import_path(text)
    ]


def check_code_is_trusted(config: Config, source: Path, trust_code: CodeTrust) -> None:
    """Reject a `config` that was stored in `source` and names external code, unless trusted."""
    components = list_import_paths(config)
    if isinstance(trust_code, Config):
        trust_code = set(components) <= set(list_import_paths(trust_code))
    if components and not trust_code:
        raise UserError(
            f"{source} names external code ({', '.join(components)}), and loading it would run "
            "that code. If you trust it, add --trust-code, or trust_code=True in Python."
        )


@contextmanager
def report_component_errors(components: Sequence[str]) -> Iterator[None]:
    """Raise any error in a block that uses `components` as a UserError, with its location."""
    try:
        yield
    except Exception as error:  # a user's code may raise anything
        if not components:
            raise
        cause = str(error) if isinstance(error, UserError) else _describe_error(error)
        raise UserError(f"{', '.join(components)}: {cause}") from None


def _describe_error(error: Exception) -> str:
    """Return the error's message, and its innermost location outside yolo4 and PyTorch."""
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("yolo4", "torch", "contextlib"):
            location = f" ({frame.f_code.co_filename}, line {line_number})"
    return f"{type(error).__name__}: {summarize_error(error)}{location}."


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _iterate_strings([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_strings(item)
