"""The class lists of YOLO data sets: name files, and `names` and `nc` in a data set config."""

from collections import Counter
from pathlib import Path
from typing import Any

from yolo4.config.yaml_parser import YamlDocument
from yolo4.data.classes import make_placeholder_names
from yolo4.data.readers.paths import FileListing, list_directory, read_lines
from yolo4.errors import UserError

NAME_FILES = ("classes.txt", "_darknet.labels")
MAX_CLASS_COUNT = 100_000
ClassNames = dict[int, str]  # by the class number in label files, in ascending order


def read_names(path: Path) -> list[str]:
    """Return the class names in a file that has one on each line.

    Raises:
        UserError: If it has none, a duplicate, or an empty line before a name.
    """
    lines = read_lines(path)
    for expected_number, (number, name) in enumerate(lines, 1):
        if number != expected_number:
            raise UserError(
                f"{path}, line {expected_number}: the line is empty, so the class number of "
                f"{name} is ambiguous. Write a name there if the labels count that line, as "
                "Darknet does; otherwise delete it."
            )
    return list(_parse_names([name for _, name in lines], str(path)).values())


def read_name_files(listing: FileListing) -> list[str]:
    """Return the classes that the name files in `listing` agree on, or [] if there is none."""
    paths = [
        directory / name
        for directory, names in listing.items()
        for name in names
        if name in NAME_FILES or (name.endswith(".names") and name != ".names")
    ]
    classes = read_names(paths[0]) if paths else []
    for other in paths[1:]:
        if read_names(other) != classes:
            raise UserError(f"{paths[0]} and {other} list different classes.")
    return classes


def parse_yaml_classes(path: Path, document: YamlDocument) -> ClassNames:
    """Return the classes of the data set config `document`, which was read from `path`.

    With only `nc`, the names come from a name file beside `path`, or are placeholders.
    """
    values, lines = document
    if "names" in values:
        names = _parse_names(values["names"], f"{path}, line {lines['names']}")
    elif "nc" in values:
        class_count = _parse_class_number(values["nc"])
        if not class_count:
            raise UserError(
                f"{path}, line {lines['nc']}: nc must be an integer from 1 to {MAX_CLASS_COUNT:,}."
            )
        listed_names = read_name_files({path.parent: list_directory(path.parent)})
        names = dict(enumerate(listed_names or make_placeholder_names(class_count)))
    else:
        raise UserError(f"{path}: no `names` or `nc`, so the classes are unknown.")
    if "nc" in values and _parse_class_number(values["nc"]) not in (len(names), max(names) + 1):
        raise UserError(
            f"{path}, line {lines['nc']}: nc is {values['nc']}, and there are {len(names)} names."
        )
    return names


def _parse_names(value: Any, location: str) -> ClassNames:
    names: ClassNames = {}
    if isinstance(value, list):
        names = dict(enumerate(value))
    elif isinstance(value, dict):
        for key, name in value.items():
            number = _parse_class_number(key)
            if number is None or number in names:
                raise UserError(
                    f"{location}: the key {key[:40]!r} must be a unique class number from 0 to "
                    f"{MAX_CLASS_COUNT:,}."
                )
            names[number] = name
    if not names or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{location}: expected a list of class names.")
    if empty_numbers := [number for number, name in names.items() if not name.strip()]:
        raise UserError(f"{location}: the name of class {empty_numbers[0]} is empty.")
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise UserError(f"{location}: the class {name} is listed {count} times.")
    return dict(sorted(names.items()))


def _parse_class_number(value: Any) -> int | None:
    is_integer = isinstance(value, str) and value.isdecimal() and len(value) < 10
    return int(value) if is_integer and int(value) <= MAX_CLASS_COUNT else None
