"""Parses one Pascal VOC XML file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from yolo4.data.dataset import ImageInfo
from yolo4.data.images import check_image_size
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.rotated_boxes import enclose_rotated_box
from yolo4.errors import UserError
from yolo4.file_io import read_text

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_OFFICIAL_DATABASE = re.compile(r"The VOC20\d\d Database")
_GEOMETRY_TAG = re.compile(r".*box|polygon|rect(angle)?|xmin|x1|points?")


class VocObject(NamedTuple):
    """One box of an <object> element."""

    name: str
    box: tuple[float, float, float, float]  # xyxy in pixels, 0-based
    is_difficult: bool


def read_voc_objects(file: Path, image: ImageInfo, issues: IssueCollector) -> list[VocObject]:
    """Return the objects in `file`, the label file of `image`.

    Raises:
        UserError: If the file is invalid, or records a size that differs from that of `image`.
    """
    root = _parse_xml(file)
    size = root.find("size")
    recorded_size = [
        _parse_number(size, side, f"{file}: size", "0") for side in ("width", "height")
    ]
    if all(recorded_size):
        check_image_size(image, recorded_size, file)
    # The official files give 1-based, inclusive pixel indices.
    is_official = any(_OFFICIAL_DATABASE.search(tag.text or "") for tag in root.iter("database"))
    origin = 1 if is_official else 0
    objects = []
    for number, element in enumerate(_find_objects(root, file, issues), 1):
        location = f"{file}, object {number}"
        name = " ".join(element.findtext("name", "").split())
        if not name:
            raise UserError(f"{location}: no <name>.")
        boxes = element.findall("bndbox")
        if not boxes:
            raise UserError(f"{location}: no <bndbox>.")
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        for box in boxes:
            x1, y1, x2, y2 = (_parse_number(box, tag, f"{location}: bndbox") for tag in CORNER_TAGS)
            x1, y1, x2, y2 = min(x1, x2) - origin, min(y1, y2) - origin, max(x1, x2), max(y1, y2)
            if degrees := _parse_rotation(element, location):
                x1, y1, width, height = enclose_rotated_box(x1, y1, x2 - x1, y2 - y1, degrees)
                x2, y2 = x1 + width, y1 + height
            objects.append(VocObject(name, (x1, y1, x2, y2), is_difficult))
    return objects


def _parse_xml(file: Path) -> Element:
    text = read_text(file, limit_mib=16)
    if "<!ENTITY" in text:
        raise UserError(f"{file}: XML entities are not allowed in labels.")
    try:
        root = fromstring(text.strip())
    except ParseError as error:
        raise UserError(f"{file}: not valid XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without any namespace
    return root


def _find_objects(root: Element, file: Path, issues: IssueCollector) -> Iterator[Element]:
    """Yield the objects at any depth in document order, and report other geometry."""
    stack = [(root, False)]
    while stack:
        element, is_in_object = stack.pop()
        is_object = _is_object(element)
        if is_object and is_in_object and element.tag != "object":
            issues.add("object_part", f"{file}: <{element.tag}>")
        elif is_object:
            yield element
        elif not is_in_object and _GEOMETRY_TAG.fullmatch(element.tag) and _has_content(element):
            raise UserError(f"{file}: <{element.tag}> is not in an object with a <bndbox>.")
        is_in_object |= is_object
        children = [child for child in element if len(child) or not is_in_object]
        stack += [(child, is_in_object) for child in reversed(children)]


def _is_object(element: Element) -> bool:
    """Return whether `element` is an object. An empty <object>, or a mere wrapper, is not."""
    if element.find("bndbox") is not None:
        return True
    if element.tag != "object" or not _has_content(element):
        return False
    return element.find("name") is not None or element.find(".//bndbox") is None


def _has_content(element: Element) -> bool:
    return bool(len(element) or element.attrib or (element.text or "").strip())


def _parse_rotation(element: Element, location: str) -> float:
    """Return the degrees in CVAT's `rotation` attribute, or 0."""
    for attribute in element.iter("attribute"):
        if attribute.findtext("name", "").strip() == "rotation":
            return _parse_number(attribute, "value", f"{location}: rotation", "0")
    return 0


def _parse_number(parent: Element | None, tag: str, location: str, default: str = "") -> float:
    text = default
    if parent is not None:
        text = parent.findtext(tag, "").strip() or default
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise UserError(f"{location}/{tag} is {text[:40]!r}; expected a number.")
