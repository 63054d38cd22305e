"""Compares an exported model with its source, by outputs and by AP."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolo4.config.loading import override_config
from yolo4.config.schema import NmsConfig
from yolo4.data.dataset import DetectionDataset
from yolo4.errors import UserError
from yolo4.evaluation.evaluator import evaluate_model
from yolo4.exporters.options import ExportOptions
from yolo4.exporters.samples import generate_pixel_batches, load_pixel_batches, sample_split
from yolo4.inference.backends.base import InferenceBackend, to_input
from yolo4.inference.backends.factory import build_reference_backend
from yolo4.inference.postprocess import BatchedDetections, apply_nms
from yolo4.log import log_info
from yolo4.serialization.bundle import ExportedModel, ModelBundle
from yolo4.structures.head_outputs import Predictions

COMPARED_IMAGE_COUNT = 4
EVALUATED_IMAGE_COUNT = 500
COMPARED_DETECTION_COUNT = 50  # of each image, with embedded NMS
MIN_SCORE = 1e-3  # the smallest denominator of a relative score error
# By precision: the maximum `OutputError`, and the default maximum drop in AP.
OUTPUT_TOLERANCES = {"fp32": 0.002, "fp16": 0.1, "int8": math.inf}
AP_TOLERANCES = {"fp32": 0.002, "fp16": 0.005, "int8": 0.015}


class OutputError(NamedTuple):
    scores: float  # the maximum error, relative to the score
    boxes: float  # the maximum error of an edge, relative to its box's longer side


INFINITE_ERROR = OutputError(math.inf, math.inf)


def verify_export(
    source: ModelBundle,
    exported: ModelBundle | ExportedModel,
    options: ExportOptions,
    dataset: DetectionDataset | None,
) -> None:
    """Log the differences between two models with the same config, and reject large ones.

    Raises:
        UserError: If the output error, or the drop in AP on `dataset`, exceeds its tolerance.
    """
    batches = generate_pixel_batches(source.config)
    if dataset:
        split = sample_split(dataset.get_split("val"), COMPARED_IMAGE_COUNT)
        batches += load_pixel_batches(split, source.config)
    error = _measure_output_error(source, exported, batches, options.nms)
    log_info(
        f"Against the source model, scores differ by at most {error.scores:.2g} of their "
        f"value, and boxes by {error.boxes:.2g} of their size."
    )
    tolerance = OUTPUT_TOLERANCES[options.precision]
    if not np.max(error) <= tolerance:  # also rejects NaN
        raise UserError(f"The difference is over {tolerance}, so nothing was written.")
    if dataset:
        _verify_ap(source, exported, options, dataset)


def _verify_ap(
    source: ModelBundle,
    exported: ModelBundle | ExportedModel,
    options: ExportOptions,
    dataset: DetectionDataset,
) -> None:
    split = sample_split(dataset.get_split("val"), EVALUATED_IMAGE_COUNT)
    config = override_config(source.config, {"nms.score": "auto"})
    source_ap = evaluate_model(source._replace(config=config), dataset, split).metrics["AP"]
    exported_ap = evaluate_model(exported._replace(config=config), dataset, split).metrics["AP"]
    log_info(
        f"AP on {len(split)} validation images: {source_ap:.4f} before, {exported_ap:.4f} after."
    )
    tolerance = AP_TOLERANCES[options.precision] if options.tolerance is None else options.tolerance
    if not source_ap - exported_ap <= tolerance:
        raise UserError(
            f"AP drops by more than {tolerance}, so nothing was written. "
            "To accept a larger drop, give it as --tolerance."
        )


@torch.inference_mode()
def _measure_output_error(
    source: ModelBundle, exported: ModelBundle | ExportedModel, batches: list[Tensor], has_nms: bool
) -> OutputError:
    source_backend = build_reference_backend(source)
    exported_backend = build_reference_backend(exported)
    errors = []
    for pixels in batches:
        expected = source_backend.predict(to_input(pixels))
        if has_nms:
            errors += _compare_detections(expected, exported_backend, pixels)
        else:
            actual = exported_backend.predict(to_input(pixels))
            errors.append(_compare_predictions(expected, actual))
    return OutputError(*np.max(errors, axis=0).tolist())


def _compare_predictions(expected: Predictions, actual: Predictions) -> OutputError:
    for expected_field, actual_field in zip(expected, actual, strict=True):
        if expected_field is None:
            continue
        if actual_field is None or actual_field.shape != expected_field.shape:
            return INFINITE_ERROR
    score_errors = _compute_score_error(expected.scores, actual.scores)
    box_errors = _compute_box_error(expected.boxes, actual.boxes)
    return OutputError(float(score_errors.max()), float(box_errors.max()))


def _compare_detections(
    expected: Predictions, backend: InferenceBackend, pixels: Tensor
) -> list[OutputError]:
    """Return the error of each image, for a `backend` with embedded NMS.

    Rounding may change which of two similar boxes is kept, so detections are not compared by rank.
    Each top detection must be a prediction of the source, with its score; the highest scores must
    agree; and yolo4's NMS must suppress none of the detections.
    """
    min_score = 0.2 * float(expected.scores.amax((1, 2)).min())  # every image has detections
    actual = backend.detect(pixels, min_score)
    errors = []
    for index, keep in enumerate(actual.keep):
        boxes = actual.boxes[index, keep][:COMPARED_DETECTION_COUNT]
        scores = actual.scores[index, keep][:COMPARED_DETECTION_COUNT]
        labels = actual.labels[index, keep][:COMPARED_DETECTION_COUNT]
        if not len(boxes) or _has_duplicates(boxes, scores, labels, backend.config.nms):
            return [INFINITE_ERROR]
        expected_scores = expected.scores[index]
        box_errors, prior_indices = _compute_box_error(expected.boxes[index], boxes[:, None]).min(1)
        score_errors = _compute_score_error(expected_scores[prior_indices, labels], scores)
        top_score_error = _compute_score_error(expected_scores.max(), scores[0])
        score_error = score_errors.max().maximum(top_score_error)
        errors.append(OutputError(float(score_error), float(box_errors.max())))
    return errors


def _has_duplicates(boxes: Tensor, scores: Tensor, labels: Tensor, config: NmsConfig) -> bool:
    """Return whether NMS suppresses any of one image's detections, with a margin for rounding."""
    lenient_config = config.model_copy(update={"iou": config.iou + 1e-3})
    candidates = BatchedDetections(boxes[None], scores[None], labels[None], scores[None] > 0)
    return not apply_nms(candidates, lenient_config).keep.all()


def _compute_score_error(expected: Tensor, actual: Tensor) -> Tensor:
    return (expected - actual).abs() / expected.clamp(min=MIN_SCORE)


def _compute_box_error(expected: Tensor, actual: Tensor) -> Tensor:
    longer_sides = (expected[..., 2:] - expected[..., :2]).amax(-1).clamp(min=1)
    return (expected - actual).abs().amax(-1) / longer_sides
