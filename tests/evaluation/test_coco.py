import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo4
from tests.helpers import evaluate_with_pycocotools, write_text
from yolo4.data.coco_json import read_detections, read_labels
from yolo4.evaluation import coco
from yolo4.evaluation.coco import STATISTICS, compute_coco_metrics

LABELS = {
    "images": [{"id": 5, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}],
    "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    "annotations": [{"image_id": 5, "category_id": 1, "bbox": [0, 0, 10, 10]}],
}
TRUE_POSITIVE = {"image_id": 5, "category_id": 1, "bbox": [0, 0, 10, 10], "score": 0.9}


def write_case(directory, labels, detections):
    return (
        write_text(Path(directory, "labels.json"), json.dumps(labels)),
        write_text(Path(directory, "detections.json"), json.dumps(detections)),
    )


def make_random_case(seed):
    """Return labels and detections with tied IoUs, areas and scores, and some empty images."""
    rng = np.random.default_rng(seed)
    images = rng.permutation(50)[:8].tolist()
    classes = rng.permutation(9)[:4].tolist()

    def make_row(image_ids):
        return {
            "image_id": int(rng.choice(image_ids)),
            "category_id": int(rng.choice(classes[:3])),
            "bbox": (16 * rng.integers([0, 0, 1, 1], [4, 4, 9, 9])).tolist(),
        }

    objects = [make_row(images[:6]) for _ in range(rng.integers(1, 60))]
    detections = [make_row(images[2:]) for _ in range(rng.choice([1, 40, 2500]))] + objects[::2]
    annotations = []
    for id, row in enumerate(objects, 1):
        _, _, width, height = row["bbox"]
        area = width * height * rng.choice([0.5, 1.0])
        annotations.append(row | {"id": id, "iscrowd": int(rng.random() < 0.15), "area": area})
    labels = {
        "info": {},
        "images": [{"id": id} for id in images],
        "categories": [{"id": id, "name": f"c{id}"} for id in classes],
        "annotations": annotations,
    }
    return labels, [box | {"score": round(rng.random(), 1)} for box in detections]


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
@given(seed=st.integers(0, 2**31))
def test_equals_pycocotools_with_crowds_ties_and_empty_images(scorer, seed):
    with tempfile.TemporaryDirectory() as directory:
        labels, detections = write_case(directory, *make_random_case(seed))
        expected = evaluate_with_pycocotools(labels, detections)
        metrics = compute_coco_metrics(read_labels(labels), read_detections(detections), scorer)
    np.testing.assert_allclose([metrics[key] for key in STATISTICS], expected.stats, 0, 1e-9)
    for index, id in enumerate(expected.params.catIds):
        precision = expected.eval["precision"][:, :, index, 0, 2]
        row = metrics["per_class"][f"c{id}"]
        expected_aps = [precision.mean(), precision[0].mean(), precision[5].mean()]
        np.testing.assert_allclose([row["AP"], row["AP50"], row["AP75"]], expected_aps, 0, 1e-9)


def test_equals_the_published_statistics(reference_data):
    directory = reference_data / "data/coco_results"
    metrics = yolo4.score(
        directory / "instances_val2014_100.json",
        directory / "instances_val2014_fakebbox100_results.json",
    )
    expected = json.loads((directory / "pycocotools_stats.json").read_text())
    np.testing.assert_allclose([metrics[key] for key in STATISTICS], expected, 0, 1e-9)


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_no_detections_score_zero_and_no_objects_are_undefined(scorer, tmp_path):
    def compute_ap(labels, detections):
        labels, detections = write_case(tmp_path, labels, detections)
        return compute_coco_metrics(read_labels(labels), read_detections(detections), scorer)["AP"]

    assert compute_ap(LABELS, []) == 0
    assert compute_ap(LABELS | {"annotations": []}, [TRUE_POSITIVE]) == -1


def test_names_take_precedence_over_ids(tmp_path):
    row = TRUE_POSITIVE | {
        "image_id": 1,
        "file_name": "a.jpg",
        "category_id": 0,
        "category_name": "dog",
    }
    assert yolo4.score(*write_case(tmp_path, LABELS, [row]))["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            TRUE_POSITIVE | {"image_id": 9},
            "detections.json, row 2: the image 9 is not in the labels",
        ),
        (TRUE_POSITIVE | {"bbox": [1, 2]}, r"detections.json: .*\[1\].bbox"),
        (TRUE_POSITIVE | {"score": "nan"}, "detections.json, row 2: .*finite"),
        ({"image_id": 5}, "detections.json: .*missing required field"),
    ],
)
def test_invalid_detection_error_names_its_row(row, message, tmp_path):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.score(*write_case(tmp_path, LABELS, [TRUE_POSITIVE, row]))


def test_integer_and_string_ids_are_equivalent(tmp_path):
    box = {"image_id": 7, "category_id": "3", "bbox": [1, 2, 30, 40]}
    labels = {
        "images": [{"id": 7}],
        "categories": [{"id": "3", "name": " cat "}],
        "annotations": [box],
    }
    detection = box | {"image_id": "7", "category_id": 3, "score": 1}
    metrics = yolo4.score(*write_case(tmp_path, labels, [detection]))
    assert metrics["per_class"]["cat"]["AP"] == pytest.approx(1)


def test_predict_output_is_matched_by_base_name_and_class_index(tmp_path):
    box = {"bbox": [1, 2, 30, 40]}
    classes = [{"id": 5, "name": "cat"}, {"id": 9, "name": "dog"}]
    labels = {"images": [{"id": 7, "file_name": "val/a.jpg"}], "categories": classes}
    labels["annotations"] = [box | {"image_id": 7, "category_id": 9}]
    row = {"image_id": 1, "file_name": "a.jpg", "category_id": 1, "category_name": "class 1"}
    paths = write_case(tmp_path, labels, [box | row | {"score": 1}])
    assert yolo4.score(*paths)["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("section", "repeated_row", "message"),
    [
        ("images", {"id": 8, "file_name": "a.jpg"}, "file_name 'a.jpg' is repeated.* 5 and 8"),
        ("categories", {"id": 8, "name": "dog"}, "category_name 'dog' is repeated.* 1 and 8"),
    ],
)
def test_repeated_name_is_an_error_unless_the_ids_agree(section, repeated_row, message, tmp_path):
    labels = LABELS | {section: [*LABELS[section], repeated_row]}
    row = TRUE_POSITIVE | {"file_name": "a.jpg", "category_name": "dog"}
    metrics = yolo4.score(*write_case(tmp_path, labels, [row]))
    assert metrics["AP"] == pytest.approx(1)
    assert len(metrics["per_class"]) == len(labels["categories"])
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.score(*write_case(tmp_path, labels, [row | {"image_id": 1, "category_id": 0}]))


def test_file_name_must_identify_one_image(tmp_path):
    images = [{"id": 5, "file_name": "val/x/a.jpg"}, {"id": 1, "file_name": "val/y/a.jpg"}]
    labels = LABELS | {"images": [*images, {"id": 2}]}
    row = TRUE_POSITIVE | {"image_id": 1}

    def score_rows(*changes):
        return yolo4.score(*write_case(tmp_path, labels, [row | change for change in changes]))

    assert score_rows({"file_name": "x/a.jpg"})["AP"] == pytest.approx(1)
    with pytest.raises(yolo4.UserError, match=r"'a\.jpg' is repeated"):
        score_rows({"file_name": "a.jpg"})
    with pytest.raises(yolo4.UserError, match=r"row 2: .* several frames or pages"):
        score_rows({"file_name": "x/a.jpg", "frame": 0}, {"file_name": "x/a.jpg", "frame": 1})


def test_parent_category_may_repeat_the_name_of_its_class(tmp_path):
    categories = [{"id": 0, "name": "dog"}, {"id": 1, "name": "dog", "supercategory": "dog"}]
    row = TRUE_POSITIVE | {"category_id": 7, "category_name": "dog"}
    paths = write_case(tmp_path, LABELS | {"categories": categories}, [row])
    assert yolo4.score(*paths)["AP"] == pytest.approx(1)


@pytest.mark.parametrize("limit_name", ["BATCH_PAIR_COUNT", "BATCH_DETECTION_COUNT"])
@pytest.mark.parametrize("seed", range(3))
def test_small_batches_equal_pycocotools_on_dense_images(seed, limit_name, tmp_path, monkeypatch):
    monkeypatch.setattr(coco, limit_name, 10)
    labels, detections = make_random_case(seed)
    labels["annotations"] += [labels["annotations"][0] | {"id": 100 + i} for i in range(101)]
    labels_path, detections_path = write_case(tmp_path, labels, detections)
    actual, expected = (
        compute_coco_metrics(read_labels(labels_path), read_detections(detections_path), scorer)
        for scorer in ("hotcoco", "pycocotools")
    )
    for key in (*STATISTICS, "AP_all"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-9)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_does_not_grow_with_the_box_pairs_of_all_images(tmp_path):
    boxes = [
        {"image_id": image_id, "category_id": 1, "bbox": [20 * index, 0, 10, 10], "score": 1}
        for image_id in range(30)
        for index in range(1000)
    ]
    labels = LABELS | {"images": [{"id": id} for id in range(30)], "annotations": boxes}
    script = (
        "import sys, yolo4; yolo4.score(*sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    paths = write_case(tmp_path, labels, boxes)
    status = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    assert peak_kib < 300 << 10  # the IoU matrices of all images take 460 MiB
