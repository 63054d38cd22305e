"""COCO's label and result files, decoded and type-checked in one pass."""

import codecs
import math
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from yolo4.data.dataset import CocoId
from yolo4.errors import UserError

DETECTIONS_FILE = "detections.json"
T = TypeVar("T")
Box = tuple[float, float, float, float]  # x, y, width, height
ImageSide = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
MAX_FILE_BYTES = 16 << 30
COCO_MAX_DETECTIONS = 100  # COCO's maxDets: the number per image and class that AP counts


class CocoImage(msgspec.Struct, gc=False):
    id: CocoId
    file_name: str = ""
    width: ImageSide | None = 0
    height: ImageSide | None = 0


class CocoCategory(msgspec.Struct, gc=False):
    id: CocoId
    name: str = ""
    supercategory: Any = None

    def __post_init__(self) -> None:
        self.name = self.name.strip()
        self.supercategory = str(self.supercategory or "").strip()


class CocoAnnotation(msgspec.Struct, gc=False):
    image_id: CocoId
    category_id: CocoId
    bbox: Box
    area: float | None = None
    iscrowd: int | bool | None = 0
    id: CocoId = 0


class CocoGroundTruth(msgspec.Struct):
    """The content of a COCO label file."""

    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation] = []


class CocoDetection(msgspec.Struct, gc=False, omit_defaults=True):
    """One row of a COCO results file, with optional fields that yolo4 adds."""

    image_id: CocoId
    category_id: CocoId
    bbox: Box
    score: float
    file_name: str | None = None
    category_name: str | None = None
    frame: int | None = None  # of a video, from 0


def read_labels(path: Path, schema: type[CocoGroundTruth] = CocoGroundTruth) -> CocoGroundTruth:
    """Decode a COCO label file as `schema`, and give each id the type of its definition.

    Raises:
        UserError: For invalid JSON, a duplicate or undefined id, or a non-finite box.
    """
    ground_truth = _decode_json(path, schema, "COCO labels")
    image_ids = _index_ids([image.id for image in ground_truth.images], path, "images")
    category_ids = _index_ids([row.id for row in ground_truth.categories], path, "categories")
    for index, annotation in enumerate(ground_truth.annotations):
        image_id = image_ids.get(annotation.image_id)
        category_id = category_ids.get(annotation.category_id)
        if image_id is None:
            cause = f"image_id {annotation.image_id!r} is not among the images"
        elif category_id is None:
            cause = f"category_id {annotation.category_id!r} is not among the categories"
        elif not math.isfinite(sum(annotation.bbox)):
            cause = "the box is not finite"
        else:
            annotation.image_id = image_id
            annotation.category_id = category_id
            continue
        raise UserError(f"{path}, annotations[{index}]: {cause}.")
    return ground_truth


def read_detections(path: Path) -> list[CocoDetection]:
    """Decode a COCO results file, or raise a UserError."""
    return _decode_json(path, list[CocoDetection], "a list of COCO detections")


def write_json(path: Path, value: object) -> None:
    """Write `value`, which may contain this module's structs, as compact JSON."""
    path.write_bytes(msgspec.json.encode(value))


def append_detections(path: Path, detections: list[CocoDetection]) -> None:
    """Extend the list that `write_json` wrote. The file is valid JSON after a failed write too."""
    if not detections:
        return
    bracket_offset = path.stat().st_size - 1
    separator = b"," if bracket_offset > 1 else b""
    content = separator + msgspec.json.encode(detections).removeprefix(b"[")
    try:
        _replace_tail(path, bracket_offset, content)
    except BaseException:
        _replace_tail(path, bracket_offset, b"]")
        raise


def _replace_tail(path: Path, offset: int, content: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.truncate()


def find_dense_images(image_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the indices of the images that have over COCO_MAX_DETECTIONS objects of one class.

    `image_indices` and `labels` are [N], with one element for each object.
    """
    class_count = labels.max(initial=0) + 1
    pair_keys, counts = np.unique(image_indices * class_count + labels, return_counts=True)
    return np.unique(pair_keys[counts > COCO_MAX_DETECTIONS] // class_count)


def add_id_aliases(values: dict[CocoId, T]) -> dict[CocoId, T]:
    """Return `values` with each id in both types, since a file may mix 7 and "7"."""
    aliases = {_convert_id_type(coco_id): value for coco_id, value in values.items()}
    return aliases | values


def _convert_id_type(coco_id: CocoId) -> CocoId:
    if isinstance(coco_id, str) and coco_id.isdecimal() and len(coco_id) < 40:
        return int(coco_id)
    return str(coco_id)


def _index_ids(ids: list[CocoId], path: Path, section: str) -> dict[CocoId, CocoId]:
    """Return a mapping from each id and its alias to the id. Reject duplicates."""
    canonical_ids: dict[CocoId, CocoId] = {}
    for index, coco_id in enumerate(ids):
        if coco_id in canonical_ids:
            raise UserError(f"{path}, {section}[{index}]: the id {coco_id!r} is used twice.")
        canonical_ids[coco_id] = coco_id
    return add_id_aliases(canonical_ids)


def _decode_json(path: Path, schema: type[T], description: str) -> T:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(content, type=schema, strict=False)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path}: not {description}: {error}.") from None
