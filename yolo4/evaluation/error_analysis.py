"""Matches detections to ground truth at IoU 0.5, for VOC's AP and an analysis of the errors.

The error types and their effect on AP follow TIDE (Bolya et al. 2020).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from yolo4.data.coco_json import CocoDetection
from yolo4.data.dataset import CocoId, DatasetSplit
from yolo4.data.validation import count_boxes_per_class
from yolo4.ops.iou import iou

FOREGROUND_IOU = 0.5  # a detection matches an object from this IoU
BACKGROUND_IOU = 0.1  # below this IoU with every object, a detection is background
MAX_IOU_PAIRS = 1 << 22  # the size of one chunk of an image's IoU matrix
NO_OBJECT = -1  # as an object index


class MatchType(IntEnum):
    """The outcome of one detection. Those after IGNORED are false positives."""

    TRUE_POSITIVE = 0
    IGNORED = 1  # matches a crowd region or a difficult object
    CLASSIFICATION = 2
    LOCALIZATION = 3
    DUPLICATE = 4
    BACKGROUND = 5


# The key of each type of false positive in `errors` of metrics.json.
ERROR_KEYS = {
    MatchType.CLASSIFICATION: "class",
    MatchType.LOCALIZATION: "place",
    MatchType.DUPLICATE: "duplicate",
    MatchType.BACKGROUND: "background",
}


class PrecisionRecallCurve(NamedTuple):
    """The precision and recall after each detection. Each field has shape [D]."""

    scores: np.ndarray  # in descending order
    precision: np.ndarray
    recall: np.ndarray

    @property
    def envelope(self) -> np.ndarray:
        """The interpolated precision: the maximum at any equal or higher recall."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    @property
    def ap(self) -> float:
        """The all-point average precision, as in VOC since 2010 and in Darknet by default."""
        return float(np.diff(self.recall, prepend=0) @ self.envelope)

    @property
    def f1(self) -> np.ndarray:
        """The harmonic mean of precision and recall."""
        return 2 * self.precision * self.recall / (self.precision + self.recall).clip(1e-12)


@dataclass(frozen=True)
class MatchResult:
    """The D detections on a split in descending order of score, with their matches."""

    split: DatasetSplit
    class_count: int
    image_indices: np.ndarray  # [D]
    boxes: np.ndarray  # [D, 4] xyxy
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D]
    match_types: np.ndarray  # [D] MatchType values
    object_indices: np.ndarray  # [D] the object that is matched or almost matched, or NO_OBJECT

    @cached_property
    def object_counts(self) -> np.ndarray:
        """[classes] the number of ground-truth objects."""
        return count_boxes_per_class(self.split, self.class_count)

    def compute_curve(self, label: int | None = None) -> PrecisionRecallCurve:
        """Return the curve of the class `label`, or by default of all classes pooled."""
        mask = self.match_types != MatchType.IGNORED
        if label is None:
            object_count = self.object_counts.sum()
        else:
            mask &= self.labels == label
            object_count = self.object_counts[label]
        is_true_positive = self.match_types[mask] == MatchType.TRUE_POSITIVE
        return _compute_curve(self.scores[mask], is_true_positive, object_count)

    def find_best_f1(self) -> dict[str, float]:
        """Return the threshold (`score`) with the highest F1, and F1, precision and recall there.

        The threshold is halfway to the next lower score, because `nms.score` is exclusive.
        """
        curve = self.compute_curve()
        next_scores = np.append(curve.scores[1:], 0)
        candidates = np.flatnonzero(curve.scores > next_scores)  # a threshold cannot split a tie
        if not len(candidates):
            return {"score": 0.0, "F1": 0.0, "precision": 0.0, "recall": 0.0}
        f1 = curve.f1
        best = candidates[f1[candidates].argmax()]
        return {
            "score": float(curve.scores[best] + next_scores[best]) / 2,
            "F1": float(f1[best]),
            "precision": float(curve.precision[best]),
            "recall": float(curve.recall[best]),
        }

    def compute_delta_ap(self) -> dict[str, float]:
        """Return the AP50 gained by fixing only one type of error, for ERROR_KEYS and `miss`."""
        is_true_positive = self.match_types == MatchType.TRUE_POSITIVE
        is_scored = self.match_types != MatchType.IGNORED
        has_object = self.object_indices != NO_OBJECT
        is_undetected = ~self.split.crowd
        is_undetected[self.object_indices[is_true_positive]] = False
        base_ap = self._compute_mean_ap(
            self.labels, is_true_positive, is_scored, self.object_counts
        )

        delta_ap = {}
        for match_type, key in ERROR_KEYS.items():
            # On each undetected object, the error with the highest score becomes a true positive.
            # The other errors of this type are removed.
            is_error = self.match_types == match_type
            rows = np.flatnonzero(is_error & has_object & is_undetected[self.object_indices])
            rows = _select_first_per_object(rows, self.object_indices)
            is_fixed = np.zeros_like(is_error)
            is_fixed[rows] = True
            labels = self.labels.copy()
            labels[rows] = self.split.labels[self.object_indices[rows]]
            is_kept = (is_scored & ~is_error) | is_fixed
            fixed_ap = self._compute_mean_ap(
                labels, is_true_positive | is_fixed, is_kept, self.object_counts
            )
            delta_ap[key] = fixed_ap - base_ap

        # An object that no detection comes close to is fixed by removing it from the ground truth.
        is_missed = is_undetected.copy()
        is_missed[self.object_indices[has_object]] = False
        miss_counts = np.bincount(self.split.labels[is_missed], minlength=self.class_count)
        fixed_ap = self._compute_mean_ap(
            self.labels, is_true_positive, is_scored, self.object_counts - miss_counts
        )
        return delta_ap | {"miss": fixed_ap - base_ap}

    def compute_confusion_matrix(self, threshold: float) -> np.ndarray:
        """Count the detections above `threshold` by [ground-truth class, predicted class].

        The shape is [classes + 1, classes + 1], and the last index is the background.
        """
        background = self.class_count
        is_kept = (self.scores > threshold) & (self.match_types != MatchType.IGNORED)
        # An object is paired with its true positive, or else with its best classification error.
        rows = np.concatenate(
            [
                np.flatnonzero(is_kept & (self.match_types == match_type))
                for match_type in (MatchType.TRUE_POSITIVE, MatchType.CLASSIFICATION)
            ]
        )
        rows = _select_first_per_object(rows, self.object_indices)
        predicted_labels = np.full(len(self.split.labels), background)
        predicted_labels[self.object_indices[rows]] = self.labels[rows]
        is_unpaired = is_kept.copy()
        is_unpaired[rows] = False

        matrix = np.zeros((background + 1, background + 1), np.int64)
        is_counted = ~self.split.crowd
        np.add.at(matrix, (self.split.labels[is_counted], predicted_labels[is_counted]), 1)
        np.add.at(matrix, (background, self.labels[is_unpaired]), 1)
        return matrix

    def get_fp_fn_masks(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the false positives [D] and the undetected objects [N] at `threshold`."""
        is_kept = self.scores > threshold
        is_true_positive = is_kept & (self.match_types == MatchType.TRUE_POSITIVE)
        fn_mask = ~self.split.crowd
        fn_mask[self.object_indices[is_true_positive]] = False
        return is_kept & (self.match_types > MatchType.IGNORED), fn_mask

    def _compute_mean_ap(
        self,
        labels: np.ndarray,
        is_true_positive: np.ndarray,
        is_scored: np.ndarray,
        object_counts: np.ndarray,
    ) -> float:
        """Average over the split's classes. One that has no objects left scores 1."""
        order = np.flatnonzero(is_scored)[labels[is_scored].argsort(kind="stable")]
        rows_by_label = np.split(order, labels[order].searchsorted(np.arange(1, self.class_count)))
        class_aps = []
        for label in np.flatnonzero(self.object_counts):
            rows = rows_by_label[label]
            curve = _compute_curve(self.scores[rows], is_true_positive[rows], object_counts[label])
            class_aps.append(curve.ap if object_counts[label] else 1.0)
        return float(np.mean(class_aps))


def match_detections(
    split: DatasetSplit, detections: list[CocoDetection], classes: list[str]
) -> MatchResult:
    """Match `detections` to the objects of `split`, as the VOC devkit does.

    Each detection must have the id of one of the split's images, and a name from `classes`.
    """
    indices_by_id: dict[CocoId, int] = {image.id: i for i, image in enumerate(split.images)}
    labels_by_name = {name: label for label, name in enumerate(classes)}
    detections = sorted(detections, key=lambda detection: -detection.score)
    image_indices = np.array([indices_by_id[d.image_id] for d in detections], np.int64)
    labels = np.array([labels_by_name[d.category_name or ""] for d in detections], np.int64)
    scores = np.array([d.score for d in detections], np.float64)
    boxes = np.array([d.bbox for d in detections], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]

    match_types = np.full(len(detections), MatchType.BACKGROUND)
    object_indices = np.full(len(detections), NO_OBJECT)
    order = image_indices.argsort(kind="stable")
    boundaries = np.arange(len(split) + 1)
    detection_offsets = image_indices[order].searchsorted(boundaries)
    object_offsets = split.image_indices.searchsorted(boundaries)
    for image_index in np.flatnonzero(np.diff(object_offsets)):
        objects = np.arange(object_offsets[image_index], object_offsets[image_index + 1])
        image_rows = order[detection_offsets[image_index] : detection_offsets[image_index + 1]]
        chunk_size = 1 + MAX_IOU_PAIRS // len(objects)
        for start in range(0, len(image_rows), chunk_size):
            rows = image_rows[start : start + chunk_size]
            match_types[rows], object_indices[rows] = _classify_detections(
                boxes[rows], labels[rows], split, objects
            )
    matched_rows = np.flatnonzero(match_types == MatchType.DUPLICATE)
    match_types[_select_first_per_object(matched_rows, object_indices)] = MatchType.TRUE_POSITIVE
    return MatchResult(
        split, len(classes), image_indices, boxes, scores, labels, match_types, object_indices
    )


def count_difficult_matches(
    split: DatasetSplit, detections: Sequence[CocoDetection], classes: list[str]
) -> np.ndarray:
    """Return [N]: for each difficult object, the number of `detections` that match it."""
    boxes_by_key = defaultdict(list)
    for detection in detections:
        boxes_by_key[detection.image_id, detection.category_name].append(detection.bbox)
    counts = np.zeros(len(split.boxes), np.int64)
    for index in np.flatnonzero(split.crowd):
        key = split.images[split.image_indices[index]].id, classes[split.labels[index]]
        boxes = torch.tensor(boxes_by_key[key], dtype=torch.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        counts[index] = (iou(boxes, torch.tensor(split.boxes[index])) >= FOREGROUND_IOU).sum()
    return counts


def _classify_detections(
    boxes: np.ndarray, labels: np.ndarray, split: DatasetSplit, objects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the match type and the object index of each detection in one image.

    Every match is returned as DUPLICATE. The caller makes each object's first one a true positive.
    """
    object_boxes = split.boxes[objects]
    is_crowd = split.crowd[objects]
    ious = iou(torch.from_numpy(boxes[:, None]), torch.from_numpy(object_boxes)).numpy()
    is_same_class = labels[:, None] == split.labels[objects]
    same_class_ious = ious * is_same_class
    non_crowd_ious = ious * (is_same_class & ~is_crowd)
    other_class_ious = ious * (~is_same_class & ~is_crowd)
    is_match = same_class_ious.max(1) >= FOREGROUND_IOU
    is_ignored = is_match & is_crowd[same_class_ious.argmax(1)]
    if split.has_crowd_regions and is_crowd.any():
        # COCO ignores a detection that has half of its area inside a crowd region.
        areas = _compute_areas(boxes)[:, None]
        intersections = ious * (areas + _compute_areas(object_boxes)) / (1 + ious)
        is_inside = intersections >= FOREGROUND_IOU * areas
        is_ignored |= ~is_match & (is_inside & is_same_class & is_crowd).any(1)

    best_other_iou = other_class_ious.max(1)
    is_mislocalized = non_crowd_ious.max(1) >= BACKGROUND_IOU
    is_misclassified = best_other_iou >= FOREGROUND_IOU
    cases = [  # the first that applies wins
        (is_ignored, MatchType.IGNORED, NO_OBJECT),
        (is_match, MatchType.DUPLICATE, objects[same_class_ious.argmax(1)]),
        (is_misclassified, MatchType.CLASSIFICATION, objects[other_class_ious.argmax(1)]),
        (is_mislocalized, MatchType.LOCALIZATION, objects[non_crowd_ious.argmax(1)]),
        (best_other_iou >= BACKGROUND_IOU, MatchType.LOCALIZATION, NO_OBJECT),  # both errors
    ]
    conditions, match_types, object_indices = zip(*cases, strict=True)
    return (
        np.select(conditions, match_types, MatchType.BACKGROUND),
        np.select(conditions, object_indices, NO_OBJECT),
    )


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _select_first_per_object(rows: np.ndarray, object_indices: np.ndarray) -> np.ndarray:
    _, first_positions = np.unique(object_indices[rows], return_index=True)
    return rows[first_positions]


def _compute_curve(
    scores: np.ndarray, is_true_positive: np.ndarray, object_count: int
) -> PrecisionRecallCurve:
    true_positive_counts = is_true_positive.cumsum()
    precision = true_positive_counts / np.arange(1, len(scores) + 1)
    return PrecisionRecallCurve(scores, precision, true_positive_counts / max(object_count, 1))
