from dataclasses import replace

import pytest

from yolo4.evaluation.coco import compute_coco_metrics
from yolo4.evaluation.error_analysis import match_detections
from yolo4.evaluation.evaluator import build_coco_ground_truth

# A difficult object and a regular one. INSIDE and MATCHING are detections on the first.
OBJECTS = [(0, 0, 0, 0, 200, 200, True), (0, 0, 300, 300, 350, 350, False)]
TRUE_POSITIVE = (0, 0, 300, 300, 350, 350, 0.5)
INSIDE = (0, 0, 10, 10, 40, 40, 0.9)
MATCHING = (0, 0, 0, 0, 200, 198, 0.8)


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize(
    ("other_detections", "category_ids", "expected"),
    [
        ([], {}, 1),
        ([INSIDE], {}, 0.5),
        ([MATCHING], {}, 1),
        ([MATCHING, (0, 0, 2, 0, 200, 200, 0.7)], {}, 1),
        ([INSIDE], {"a": 0, "b": 1}, 1),
    ],
    ids=["missed", "inside", "matched", "matched twice", "inside a COCO crowd"],
)
def test_difficult_object_ignores_only_iou_matches(
    other_detections, category_ids, expected, scorer, build_case, classes
):
    split, detections = build_case(OBJECTS, [*other_detections, TRUE_POSITIVE])
    split = replace(split, category_ids=category_ids)
    ground_truth = build_coco_ground_truth(split, classes, detections)
    metrics = compute_coco_metrics(ground_truth, detections, scorer)
    assert (metrics["AP"], metrics["AP50"]) == pytest.approx((expected, expected))
    assert metrics["per_class"]["a"]["objects"] == 1


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_ap_all_is_not_limited_to_100_detections(scorer, build_case, classes):
    boxes = [(0, 0, 10 * index, 0, 10 * index + 9, 9) for index in range(250)]
    split, detections = build_case([(*box, False) for box in boxes], [(*box, 0.9) for box in boxes])
    metrics = compute_coco_metrics(build_coco_ground_truth(split, classes), detections, scorer)
    assert metrics["AP"] == pytest.approx(0.4, abs=0.01)
    assert metrics["AP_all"] == pytest.approx(1)
    assert match_detections(split, detections, classes).compute_curve(0).ap == pytest.approx(1)
