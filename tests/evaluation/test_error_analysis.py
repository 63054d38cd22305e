import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from yolo4.evaluation.error_analysis import ERROR_KEYS, MatchType, match_detections

# (image, label, x1, y1, x2, y2)
LABELED_BOXES = st.tuples(
    *[st.integers(0, 1)] * 2, *[st.integers(0, 8)] * 2, *[st.integers(14, 25)] * 2
)


def compute_devkit_ap(objects, detections, label):
    """A reference implementation of the matching loop in the Pascal VOC devkit."""
    class_objects = [
        (image, tuple(box), is_difficult)
        for image, object_label, *box, is_difficult in objects
        if object_label == label
    ]
    matched_objects = set()
    is_true_positive = []
    for image, detection_label, *box, _ in sorted(detections, key=lambda row: -row[-1]):
        if detection_label != label:
            continue
        candidates = [(other, flag) for index, other, flag in class_objects if index == image]
        ious = [box_iou(torch.tensor([box]), torch.tensor([c])).item() for c, _ in candidates]
        if max(ious, default=0) < 0.5:
            is_true_positive.append(False)
            continue
        object_box, is_difficult = candidates[np.argmax(ious)]
        if not is_difficult:
            is_true_positive.append((image, object_box) not in matched_objects)
            matched_objects.add((image, object_box))
    precision = np.cumsum(is_true_positive) / np.arange(1, len(is_true_positive) + 1)
    object_count = sum(not is_difficult for _, _, is_difficult in class_objects)
    return sum(precision[i:].max() for i in np.flatnonzero(is_true_positive)) / object_count


def make_object(image, label, x):
    return image, label, x, 0, x + 100, 100, False


def make_detection(image, label, x, score):
    return image, label, x, 0, x + 100, 100, score


@given(
    difficult_by_box=st.dictionaries(LABELED_BOXES, st.booleans(), max_size=8),
    boxes=st.lists(LABELED_BOXES, max_size=12),
)
def test_voc_ap_equals_the_devkit(difficult_by_box, boxes, build_case, classes):
    objects = [(*box, is_difficult) for box, is_difficult in difficult_by_box.items()]
    detections = [(*box, 1 / (2 + index)) for index, box in enumerate(boxes)]
    matches = match_detections(*build_case(objects, detections), classes)
    for label in np.flatnonzero(matches.object_counts):
        expected = compute_devkit_ap(objects, detections, label)
        assert matches.compute_curve(label).ap == pytest.approx(expected)
    if matches.object_counts.any():
        assert min(matches.compute_delta_ap().values()) >= -1e-12  # a fix never lowers AP
        assert (matches.compute_confusion_matrix(0.2)[:-1].sum(1) == matches.object_counts).all()


@pytest.mark.parametrize(
    ("key", "false_positive", "expected"),
    [
        ("class", make_detection(0, 1, 200, 0.9), 0.5),
        ("place", make_detection(0, 0, 250, 0.9), 0.75),
        ("background", make_detection(1, 0, 200, 0.9), 0.25),
        ("duplicate", make_detection(0, 0, 10, 0.7), 0),
    ],
)
def test_each_error_type_has_its_key_and_delta_ap(
    key, false_positive, expected, build_case, classes
):
    objects = [make_object(0, 0, 0), make_object(0, 0, 200)]
    detections = [make_detection(0, 0, 0, 0.8), false_positive]
    matches = match_detections(*build_case(objects, detections), classes)
    true_positive_type, error_type = sorted(matches.match_types)
    assert true_positive_type == MatchType.TRUE_POSITIVE
    assert ERROR_KEYS[error_type] == key
    delta_ap = matches.compute_delta_ap()
    assert delta_ap.pop(key) == expected
    assert (delta_ap.pop("miss") > 0) == (key in ("background", "duplicate"))
    assert not any(delta_ap.values())


def test_best_f1_threshold_and_its_confusion_matrix(build_case, classes):
    objects = [make_object(0, 0, 0), make_object(0, 1, 200), make_object(1, 1, 0)]
    detections = [
        make_detection(0, 0, 0, 0.9),
        make_detection(0, 0, 200, 0.8),
        make_detection(1, 1, 0, 0.7),
        make_detection(1, 1, 900, 0.1),
    ]
    matches = match_detections(*build_case(objects, detections), classes)
    expected = {"score": 0.4, "F1": 2 / 3, "precision": 2 / 3, "recall": 2 / 3}
    assert matches.find_best_f1() == pytest.approx(expected)
    assert matches.compute_confusion_matrix(0.4).tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 0]]
