"""Computes COCO statistics, with hotcoco or pycocotools. Every reported COCO AP comes from here."""

import contextlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from yolo4.data.coco_json import (
    COCO_MAX_DETECTIONS,
    CocoDetection,
    CocoGroundTruth,
    find_dense_images,
)
from yolo4.data.dataset import CocoId
from yolo4.errors import UserError, import_optional_dependency
from yolo4.evaluation.name_matching import UNKNOWN, get_column, match_categories, match_images
from yolo4.log import log_warning

if TYPE_CHECKING:  # importing the schema would add 20% to the time of `yolo4 score`
    from yolo4.config.schema import Scorer

STATISTICS = (
    *("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"),
    *("AR1", "AR10", "AR100", "AR_small", "AR_medium", "AR_large"),
)
Metrics = dict[str, Any]
# The limits of one hotcoco batch. It takes 16 bytes for each pair of an object and a detection,
# and about 300 for each detection. Small batches reuse that memory, which avoids page faults.
BATCH_PAIR_COUNT = 1 << 22
BATCH_DETECTION_COUNT = 1 << 15

# The columns of the detection table [D, 7], in the layout that both libraries read. The object
# table [N, 8] has the first five, and CATEGORY. Images and categories are numbered from 1.
_IMAGE, _BBOX, _SCORE, _CATEGORY = 0, slice(1, 5), 5, 6
_IS_CROWD, _AREA = 5, 7  # of the object table
_IOU_50_INDEX, _IOU_75_INDEX = 0, 5  # among COCO's ten thresholds


def compute_coco_metrics(
    ground_truth: CocoGroundTruth,
    detections: list[CocoDetection],
    scorer: "Scorer" = "hotcoco",
    source: str = "detections",
) -> Metrics:
    """Score `detections` against `ground_truth`.

    Args:
        ground_truth: The images, categories and annotations.
        detections: Matched to images and categories by name where both have names, or else by id.
        scorer: The library to use. Both give the same values.
        source: The name of the detections in messages.

    Returns:
        STATISTICS and `per_class`, as fractions. As in pycocotools, a value is −1 if there are no
        objects for it. If an image has over 100 objects of one class, there is also `AP_all`: the
        AP without COCO's limit of 100 detections.

    Raises:
        UserError: A detection is not finite, or its image is unknown or ambiguous.
    """
    # COCO breaks score ties by image id, so the numbering preserves that order.
    image_numbers = _assign_numbers(image.id for image in ground_truth.images)
    category_numbers = _assign_numbers(category.id for category in ground_truth.categories)
    object_table = _build_object_table(ground_truth, image_numbers, category_numbers)
    detection_table = _build_detection_table(
        ground_truth, detections, image_numbers, category_numbers, source
    )
    if not len(detection_table) or not len(object_table):
        # pycocotools rejects an empty list. One box far from every object gives the same scores.
        detection_table = np.array([[1, -1e9, -1e9, 1, 1, 0, 1]], dtype=np.float64)
    run_scorer = partial(
        {"hotcoco": _run_hotcoco, "pycocotools": _run_pycocotools}[scorer],
        [{"id": number, "width": 0, "height": 0} for number in image_numbers.values()],
        [{"id": number, "name": str(number)} for number in category_numbers.values()],
        object_table,
        detection_table,
    )
    evaluation = run_scorer(None)

    metrics: Metrics = dict(zip(STATISTICS, map(float, evaluation.stats), strict=True))
    if len(find_dense_images(object_table[:, _IMAGE], object_table[:, _CATEGORY])):
        precision = _get_precision(run_scorer(max(len(detection_table), COCO_MAX_DETECTIONS)))
        defined_values = precision[precision >= 0]
        metrics["AP_all"] = float(defined_values.mean()) if len(defined_values) else -1.0
    metrics["per_class"] = _compute_class_metrics(
        ground_truth, category_numbers, object_table, _get_precision(evaluation)
    )
    return metrics


def _assign_numbers(ids: Iterable[CocoId]) -> dict[CocoId, int]:
    sorted_ids = sorted(ids, key=lambda id: (isinstance(id, str), id))
    return {id: number for number, id in enumerate(sorted_ids, 1)}


def _build_object_table(
    ground_truth: CocoGroundTruth,
    image_numbers: dict[CocoId, int],
    category_numbers: dict[CocoId, int],
) -> np.ndarray:
    annotations = ground_truth.annotations
    table = np.empty((len(annotations), 8))
    table[:, _IMAGE] = [image_numbers[row.image_id] for row in annotations]
    table[:, _BBOX] = _stack_boxes(annotations)
    table[:, _IS_CROWD] = [bool(row.iscrowd) for row in annotations]
    table[:, _CATEGORY] = [category_numbers[row.category_id] for row in annotations]
    table[:, _AREA] = [
        row.bbox[2] * row.bbox[3] if row.area is None else row.area for row in annotations
    ]
    return table


def _build_detection_table(
    ground_truth: CocoGroundTruth,
    detections: list[CocoDetection],
    image_numbers: dict[CocoId, int],
    category_numbers: dict[CocoId, int],
    source: str,
) -> np.ndarray:
    table = np.empty((len(detections), 7))
    table[:, _IMAGE] = match_images(ground_truth, detections, image_numbers, source)
    table[:, _CATEGORY] = match_categories(ground_truth, detections, category_numbers, source)
    table[:, _BBOX] = _stack_boxes(detections)
    table[:, _SCORE] = np.fromiter(get_column(detections, "score"), float, len(table))

    is_finite = np.isfinite(table)
    if not is_finite.all():
        row_number = is_finite.all(1).argmin() + 1
        raise UserError(f"{source}, row {row_number}: the box and the score must be finite.")
    is_unknown = table[:, _CATEGORY] == UNKNOWN
    if is_unknown.any():
        log_warning(
            f"{source}: {is_unknown.sum()} detection(s) of classes that the labels lack are not "
            "scored."
        )
        return table[~is_unknown]
    return table


def _stack_boxes(rows: list) -> np.ndarray:
    coordinates = chain.from_iterable(get_column(rows, "bbox"))
    return np.fromiter(coordinates, float, 4 * len(rows)).reshape(-1, 4)


def _get_precision(evaluation: Any) -> np.ndarray:
    """Return [IoU, recall, category], for objects of any size and the highest detection limit."""
    return np.asarray(evaluation.eval["precision"])[..., 0, -1]


def _compute_class_metrics(
    ground_truth: CocoGroundTruth,
    category_numbers: dict[CocoId, int],
    object_table: np.ndarray,
    precision: np.ndarray,
) -> dict[str, Metrics]:
    # Crowds are not counted, nor are difficult objects, whose area is negative.
    is_counted = (object_table[:, _IS_CROWD] == 0) & (object_table[:, _AREA] >= 0)
    object_counts = np.bincount(
        object_table[is_counted, _CATEGORY].astype(int), minlength=len(category_numbers) + 1
    )
    class_metrics = {}
    for key, category in zip(_make_class_keys(ground_truth), ground_truth.categories, strict=True):
        number = category_numbers[category.id]
        class_precision = precision[..., number - 1]
        class_metrics[key] = {
            "AP": float(class_precision.mean()),
            "AP50": float(class_precision[_IOU_50_INDEX].mean()),
            "AP75": float(class_precision[_IOU_75_INDEX].mean()),
            "objects": int(object_counts[number]),
        }
    return class_metrics


def _make_class_keys(ground_truth: CocoGroundTruth) -> list[str]:
    """Return the keys of `per_class`. A repeated name is followed by its id."""
    names = [category.name or str(category.id) for category in ground_truth.categories]
    name_counts = Counter(names)
    return [
        name if name_counts[name] == 1 else f"{name} (id {category.id})"
        for name, category in zip(names, ground_truth.categories, strict=True)
    ]


def _run_hotcoco(
    images: list[dict],
    categories: list[dict],
    object_table: np.ndarray,
    detection_table: np.ndarray,
    max_detections: int | None,
) -> Any:
    """Evaluate in batches, because COCOeval.evaluate keeps the IoU matrix of every image."""
    import hotcoco

    parameters = hotcoco.Params()
    if max_detections:  # AP_all needs only the first area range, which includes every object
        parameters.max_dets = [max_detections]
        parameters.area_rng = parameters.area_rng[:1]
        parameters.area_rng_lbl = parameters.area_rng_lbl[:1]
    stream = hotcoco.StreamingEval(categories, params=parameters)
    batches = _split_batches(len(images), object_table, detection_table)
    for image_range, object_rows, detection_rows in batches:
        stream.update(images[image_range], _make_annotations(object_rows), detection_rows)
    evaluation = stream.finalize()
    evaluation.accumulate()
    if not max_detections:
        evaluation.summary_lines()  # computes `stats`
    return evaluation


def _split_batches(
    image_count: int, object_table: np.ndarray, detection_table: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield ranges of image indices, with their rows of both tables."""
    object_order, object_offsets = _group_by_image(object_table, image_count)
    detection_order, detection_offsets = _group_by_image(detection_table, image_count)
    pair_counts = np.diff(object_offsets) * np.diff(detection_offsets)
    # The sum increases whenever either cumulative count passes a multiple of its limit.
    batch_indices = pair_counts.cumsum() // BATCH_PAIR_COUNT
    batch_indices += detection_offsets[1:] // BATCH_DETECTION_COUNT
    _, batch_starts = np.unique(batch_indices, return_index=True)
    for start, stop in pairwise([*batch_starts.tolist(), image_count]):
        yield (
            slice(start, stop),
            object_table[object_order[object_offsets[start] : object_offsets[stop]]],
            detection_table[detection_order[detection_offsets[start] : detection_offsets[stop]]],
        )


def _group_by_image(table: np.ndarray, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts the rows by image, and the [images + 1] offsets into it."""
    order = table[:, _IMAGE].argsort(kind="stable")
    return order, table[order, _IMAGE].searchsorted(np.arange(1, image_count + 2))


def _make_annotations(object_table: np.ndarray) -> list[dict]:
    integer_columns = object_table[:, [_IMAGE, _CATEGORY, _IS_CROWD]].astype(np.int64).T.tolist()
    boxes = object_table[:, _BBOX].tolist()
    rows = zip(*integer_columns, boxes, object_table[:, _AREA].tolist(), strict=True)
    return [
        {
            "id": number,
            "image_id": image,
            "bbox": box,
            "category_id": category,
            "iscrowd": is_crowd,
            "area": area,
        }
        for number, (image, category, is_crowd, box, area) in enumerate(rows, 1)
    ]


def _run_pycocotools(
    images: list[dict],
    categories: list[dict],
    object_table: np.ndarray,
    detection_table: np.ndarray,
    max_detections: int | None,
) -> Any:
    coco = import_optional_dependency("pycocotools.coco", "pycocotools")
    cocoeval = import_optional_dependency("pycocotools.cocoeval", "pycocotools")
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = coco.COCO()
        dataset.dataset = {
            "info": {},
            "images": images,
            "categories": categories,
            "annotations": _make_annotations(object_table),
        }
        dataset.createIndex()
        evaluation = cocoeval.COCOeval(dataset, dataset.loadRes(detection_table), "bbox")
        if max_detections:
            evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
        if not max_detections:
            evaluation.summarize()
    return evaluation
