"""A YAML parser that keeps scalars as strings, so that the schema types `1e-3`, `off` and `no`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from yolo4.errors import UserError
from yolo4.file_io import read_text

MAX_DEPTH = 32
MAX_VALUES = 200_000  # after aliases are expanded


class YamlDocument(NamedTuple):
    value: Any  # dicts, lists and strings
    lines: dict[str, int]  # dotted key -> line number


def parse_yaml(text: str, format_location: Callable[[int], str]) -> YamlDocument:
    """Parse `text`. `format_location` turns a line number into the prefix of an error message.

    Raises:
        UserError: If `text` is invalid, repeats a key, or exceeds MAX_DEPTH or MAX_VALUES.
    """
    lines: dict[str, int] = {}
    value_count = 0

    def convert_node(node: yaml.Node, keys: tuple[str, ...], depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        if value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, keys, depth + 1) for item in node.value]
        mapping = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{format_location(line)}: a key must be a scalar.")
            if key.value in mapping:
                raise UserError(f"{format_location(line)}: {key.value} is given twice.")
            lines[".".join((*keys, key.value))] = line
            mapping[key.value] = convert_node(value, (*keys, key.value), depth + 1)
        return mapping

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return YamlDocument("" if root is None else convert_node(root, (), 0), lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{format_location(line)}: not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{format_location(line)}: not valid YAML: {error.reason}.") from None
    except RecursionError:
        raise UserError(
            f"{format_location(1)}: exceeds the limit of {MAX_DEPTH} levels "
            f"or {MAX_VALUES:,} values."
        ) from None


def read_yaml(path: Path) -> YamlDocument:
    """Parse the file at `path`, and raise a UserError unless it is a mapping or empty."""
    value, lines = parse_yaml(read_text(path, limit_mib=4), lambda line: f"{path}, line {line}")
    if value and not isinstance(value, dict):
        raise UserError(f"{path}: expected lines of `key: value`.")
    return YamlDocument(value or {}, lines)
