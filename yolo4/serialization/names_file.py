"""Text files with one class name on each line: Darknet's .names and YOLO's classes.txt."""

from collections.abc import Sequence
from pathlib import Path

from yolo4.data.classes import COCO_CLASSES, make_placeholder_names
from yolo4.data.readers.class_lists import read_names
from yolo4.errors import UserError
from yolo4.log import log_warning


def make_single_line_names(classes: Sequence[str]) -> list[str]:
    """Replace line breaks with spaces, which class matching ignores."""
    lines = [" ".join(name.splitlines()).strip() for name in classes]
    for name, line in zip(classes, lines, strict=True):
        if not line or (line != name and lines.count(line) > 1):
            raise UserError(
                f"The class name {name!r} cannot be written on one line: "
                f"{line!r} is empty or is the name of another class."
            )
        if line != name:
            log_warning(f"the class name {name!r} is written as {line!r}.")
    return lines


def write_names_file(path: Path, classes: Sequence[str]) -> None:
    """Write `classes` as UTF-8, one on each line."""
    text = "".join(f"{line}\n" for line in make_single_line_names(classes))
    path.write_text(text, "utf-8", newline="\n")


def load_class_names(path: Path, names_path: Path | None, class_count: int) -> list[str]:
    """Return the class names of the weights in `path`, which does not store any."""
    if names_path:
        classes = read_names(names_path)
        if len(classes) != class_count:
            raise UserError(
                f"{names_path} has {len(classes)} names, and {path} has {class_count} classes."
            )
        return classes
    if class_count == len(COCO_CLASSES):
        log_warning(f"{path} has 80 classes and no --names, so they are assumed to be COCO's.")
        return COCO_CLASSES
    log_warning(f"{path} has no --names, so its {class_count} classes are named by index.")
    return make_placeholder_names(class_count)
