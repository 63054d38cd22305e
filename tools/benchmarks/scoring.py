"""`yolo4 score` against pycocotools, as processes, on synthetic files of COCO's size."""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkContext, run_timed, run_yolo4
from yolo4.evaluation.coco import STATISTICS

CLASS_COUNT = 80
DETECTIONS_PER_IMAGE = 80
OBJECTS_PER_IMAGE = 7
PYCOCOTOOLS_SCRIPT = """
import json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
ground_truth = COCO(sys.argv[1])
evaluation = COCOeval(ground_truth, ground_truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate()
evaluation.accumulate()
evaluation.summarize()
with open(sys.argv[3], "w") as file:
    json.dump(evaluation.stats.tolist(), file)
"""


def measure_scoring(benchmark: BenchmarkContext, detection_count: int) -> None:
    """Log the time of both scorers, and the largest difference between their metrics."""
    directory = benchmark.make_directory()
    paths = _write_coco_files(directory, detection_count)
    seconds = min(
        run_yolo4("score", *paths, "--out", directory / str(index)).seconds for index in range(3)
    )
    stats_path = directory / "stats.json"
    reference_seconds = run_timed(
        sys.executable, "-c", PYCOCOTOOLS_SCRIPT, *paths, stats_path
    ).seconds
    actual = json.loads((directory / "0" / "metrics.json").read_text())
    expected = dict(zip(STATISTICS, json.loads(stats_path.read_text()), strict=True))
    benchmark.log_result(
        "scoring",
        detections=detection_count,
        seconds=seconds,
        pycocotools_seconds=reference_seconds,
        ratio=reference_seconds / seconds,
        max_difference=max(abs(actual[name] - expected[name]) for name in STATISTICS),
    )


def _write_coco_files(directory: Path, detection_count: int) -> tuple[Path, Path]:
    """Write labels, and detections that are jittered labels. Half of them get a random class."""
    rng = np.random.default_rng(0)
    image_count = max(1, detection_count // DETECTIONS_PER_IMAGE)
    object_count = image_count * OBJECTS_PER_IMAGE
    image_ids = rng.integers(image_count, size=object_count)
    category_ids = rng.integers(CLASS_COUNT, size=object_count)
    positions = rng.uniform(0, 400, (object_count, 2))
    sizes = 2 ** rng.uniform(3, 8, (object_count, 2))
    boxes = np.hstack([positions, sizes])
    objects = zip(image_ids.tolist(), category_ids.tolist(), boxes.round(2).tolist(), strict=True)
    annotations = [
        {"id": annotation_id, "image_id": image_id, "category_id": category_id, "bbox": box}
        | {"area": box[2] * box[3], "iscrowd": int(annotation_id % 80 == 0)}
        for annotation_id, (image_id, category_id, box) in enumerate(objects, 1)
    ]
    labels = {
        "info": {},
        "images": [{"id": index} for index in range(image_count)],
        "categories": [{"id": index, "name": str(index)} for index in range(CLASS_COUNT)],
        "annotations": annotations,
    }

    object_indices = rng.integers(object_count, size=detection_count)
    object_indices = object_indices[image_ids[object_indices].argsort()]
    jitter = np.tile(sizes[object_indices], 2) * rng.normal(0, 0.1, (detection_count, 4))
    random_category_ids = rng.integers(CLASS_COUNT, size=detection_count)
    keeps_class = rng.random(detection_count) < 0.5
    columns = {
        "image_id": image_ids[object_indices],
        "category_id": np.where(keeps_class, category_ids[object_indices], random_category_ids),
        "bbox": (boxes[object_indices] + jitter).round(2),
        "score": rng.random(detection_count).round(4),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    detections = [dict(zip(columns, row, strict=True)) for row in rows]

    labels_path, detections_path = directory / "labels.json", directory / "detections.json"
    labels_path.write_text(json.dumps(labels))
    detections_path.write_text(json.dumps(detections))
    return labels_path, detections_path
