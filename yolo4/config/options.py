"""The list of config options, generated from the schema."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from yolo4.config.schema import Config
from yolo4.errors import UserError, suggest_closest_name

_TYPE_DESCRIPTIONS = {
    "integer": "an integer",
    "number": "a number",
    "boolean": "true | false",
    "string": "a path",
    "null": "none",
}
_BOUND_OPERATORS = {
    "minimum": ">=",
    "exclusiveMinimum": ">",
    "maximum": "<=",
    "exclusiveMaximum": "<",
}


class OptionInfo(NamedTuple):
    """The description of one config option.

    Attributes:
        key: The dotted key, such as `train.epochs`.
        expects: The accepted values, as text.
        default: The default value, spelled as on the command line.
        meaning: The help text.
    """

    key: str
    expects: str
    default: str
    meaning: str


@cache
def get_all_options() -> dict[str, OptionInfo]:
    """Return every option by its dotted key, in the schema's order."""
    schema = Config.model_json_schema()

    def iterate_options(section: dict[str, Any], prefix: str) -> Iterator[OptionInfo]:
        for name, field in section["properties"].items():
            if "$ref" in field:
                subsection = schema["$defs"][field["$ref"].removeprefix("#/$defs/")]
                yield from iterate_options(subsection, f"{prefix}{name}.")
            else:
                default = json.dumps(field["default"]).strip('"').replace("null", "none")
                help_text = " ".join(field["description"].split())
                yield OptionInfo(prefix + name, _describe_values(field), default, help_text)

    return {option.key: option for option in iterate_options(schema, "")}


def list_section_options(section: str) -> list[OptionInfo]:
    """Return the options under the dotted prefix `section`, or all of them if it is empty.

    Raises:
        UserError: If `section` is neither a section nor a key.
    """
    options = get_all_options()
    prefix = f"{section}." if section else ""
    matches = [option for key, option in options.items() if f"{key}.".startswith(prefix)]
    if not matches:
        sections = {key.rpartition(".")[0] for key in options}
        suggestion = suggest_closest_name(section, [*sections, *options])
        raise UserError(f"There is no section {section}.{suggestion}")
    return matches


def _describe_values(field: dict[str, Any]) -> str:
    """Return the values that the JSON schema `field` accepts, as text."""
    if "expects" in field:
        return field["expects"]
    if "anyOf" in field:
        return ", or ".join(map(_describe_values, field["anyOf"]))
    if "enum" in field or "const" in field:
        return " | ".join(field.get("enum") or [field["const"]])
    bounds = " and ".join(
        f"{operator} {field[name]}" for name, operator in _BOUND_OPERATORS.items() if name in field
    )
    return f"{_TYPE_DESCRIPTIONS[field['type']]} {bounds}".strip()
