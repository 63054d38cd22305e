"""Runs a model on a split, and scores its detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolo4.config.schema import NmsConfig
from yolo4.data.classes import match_classes
from yolo4.data.coco_json import (
    CocoAnnotation,
    CocoCategory,
    CocoDetection,
    CocoGroundTruth,
    CocoImage,
)
from yolo4.data.dataset import CocoId, DatasetSplit, DetectionDataset
from yolo4.data.image_cache import ImageCache
from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.evaluation.coco import Metrics, compute_coco_metrics
from yolo4.evaluation.error_analysis import MatchResult, count_difficult_matches, match_detections
from yolo4.inference.detector import EVALUATION_SCORE_THRESHOLD, Detector
from yolo4.inference.result_formats import convert_to_coco
from yolo4.inference.tta import InputImage, get_images_per_batch, is_single_view
from yolo4.serialization.bundle import ExportedModel, ModelBundle
from yolo4.system import map_in_threads

DIFFICULT_AREA = -1.0  # outside every area range, so COCO's evaluation ignores the object


class EvaluationResult(NamedTuple):
    """The metrics of an evaluation, with its inputs in COCO's format."""

    metrics: Metrics
    labels: CocoGroundTruth
    detections: list[CocoDetection]


def evaluate_model(
    model: ModelBundle | ExportedModel, dataset: DetectionDataset, split: DatasetSplit
) -> EvaluationResult:
    """Evaluate `model` on one `split` of `dataset`, reading each image from disk when needed."""
    image_cache = ImageCache(split, model.config.data.model_copy(update={"cache": "off"}))
    return evaluate_split(model, image_cache, dataset.classes)


def evaluate_split(
    model: ModelBundle | ExportedModel,
    image_cache: ImageCache,
    classes: list[str],
    distributed: DistributedContext = SINGLE_PROCESS,
) -> EvaluationResult:
    """Run `model` on the images of a split, and compute the COCO statistics.

    Args:
        model: The model. Its classes are matched to `classes` by name.
        image_cache: The source of the split's images.
        classes: The data set's class names.
        distributed: Each rank runs one shard of the images, and all return the complete result.
    """
    split = image_cache.split
    detector = Detector(_adapt_model(model, split, classes), EVALUATION_SCORE_THRESHOLD)
    category_ids = get_category_ids(split, classes)
    # Sorted by image size, so that batches are full.
    indices = np.lexsort(image_cache.sizes.T).tolist()[distributed.rank :: distributed.world_size]
    inference_config = model.config.inference
    if is_single_view(inference_config):
        read_pixels = image_cache.__getitem__
    else:
        read_pixels = image_cache.read_original
    chunk_size = 1 if image_cache.is_decoded else get_images_per_batch(inference_config)
    pixels = map_in_threads(read_pixels, indices, chunk_size)
    original_sizes = ((split.images[i].width, split.images[i].height) for i in indices)
    predictions = detector.detect(map(InputImage, pixels, original_sizes))

    local_detections = {}
    for index, prediction in zip(indices, predictions, strict=True):
        image = split.images[index]
        local_detections[index] = convert_to_coco(
            prediction, image.id, image.file_name, category_ids
        )
    detections_by_image = {}
    for shard in distributed.all_gather_object(local_detections):
        detections_by_image.update(shard)
    detections = [row for _, rows in sorted(detections_by_image.items()) for row in rows]
    ground_truth = build_coco_ground_truth(split, classes, detections)
    metrics = compute_coco_metrics(ground_truth, detections, detector.config.inference.scorer)
    metrics["images"] = len(detections_by_image)
    return EvaluationResult(metrics, ground_truth, detections)


def analyze_errors(
    evaluation: EvaluationResult, split: DatasetSplit, classes: list[str]
) -> tuple[Metrics, MatchResult]:
    """Return the metrics with `AP50_voc`, `best_f1` and `errors` added, and the matches."""
    matches = match_detections(split, evaluation.detections, classes)
    voc_aps = [
        matches.compute_curve(label).ap if object_count else -1.0
        for label, object_count in enumerate(matches.object_counts)
    ]
    metrics = evaluation.metrics | {
        "AP50_voc": float(np.mean([ap for ap in voc_aps if ap >= 0])),
        "best_f1": matches.find_best_f1(),
        "errors": matches.compute_delta_ap(),
        "per_class": {
            name: evaluation.metrics["per_class"][name] | {"AP50_voc": ap}
            for name, ap in zip(classes, voc_aps, strict=True)
        },
    }
    return metrics, matches


def get_category_ids(split: DatasetSplit, classes: list[str]) -> dict[str, CocoId]:
    """Return each class's category id: that of the COCO file, or else one from its index."""
    file_ids = split.category_ids
    first_unused_id = 1 + max((id for id in file_ids.values() if isinstance(id, int)), default=-1)
    return {name: file_ids.get(name, first_unused_id + index) for index, name in enumerate(classes)}


def build_coco_ground_truth(
    split: DatasetSplit, classes: list[str], detections: Sequence[CocoDetection] = ()
) -> CocoGroundTruth:
    """Convert the annotations of `split` to COCO's format.

    A difficult object gets DIFFICULT_AREA, since `iscrowd` would ignore all boxes inside it.
    COCO matches such an object once, and the VOC devkit any number of times, so it is repeated
    for each of the `detections` that matches it.
    """
    category_ids = get_category_ids(split, classes)
    boxes = np.hstack([split.boxes[:, :2], split.boxes[:, 2:] - split.boxes[:, :2]])
    if split.crowd.any() and not split.has_crowd_regions:
        areas = np.where(split.crowd, DIFFICULT_AREA, split.areas)
        crowd_flags = np.zeros_like(split.crowd)
        repeat_counts = count_difficult_matches(split, detections, classes).clip(1)
    else:
        areas = split.areas
        crowd_flags = split.crowd
        repeat_counts = np.ones(len(boxes), np.int64)
    columns = [
        column.repeat(repeat_counts, axis=0).tolist()
        for column in (split.image_indices, split.labels, boxes, areas, crowd_flags)
    ]
    annotations = [
        CocoAnnotation(
            split.images[image_index].id, category_ids[classes[label]], box, area, int(is_crowd), id
        )
        for id, (image_index, label, box, area, is_crowd) in enumerate(
            zip(*columns, strict=True), 1
        )
    ]
    return CocoGroundTruth(
        [CocoImage(image.id, image.file_name, image.width, image.height) for image in split.images],
        [CocoCategory(id, name) for name, id in category_ids.items()],
        annotations,
    )


def _adapt_model(
    model: ModelBundle | ExportedModel, split: DatasetSplit, classes: list[str]
) -> ModelBundle | ExportedModel:
    """Return `model` with the data set's class names, and a detection limit for its images."""
    name_mapping = match_classes(model.classes, classes)
    model = model._replace(classes=[name_mapping.get(name, name) for name in model.classes])
    required_limit = 2 * int(np.bincount(split.image_indices).max(initial=0))
    default_limit = NmsConfig().max_detections
    if model.config.nms.max_detections == default_limit and default_limit < required_limit:
        nms = model.config.nms.model_copy(update={"max_detections": required_limit})
        model = model._replace(config=model.config.model_copy(update={"nms": nms}))
    return model
