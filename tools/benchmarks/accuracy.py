"""Time to accuracy: yolo4 and the peer train from scratch at 320, and are evaluated on `test`."""

import statistics
from pathlib import Path
from typing import Any

import yolo4
from benchmarks.harness import BenchmarkContext, run_yolo4
from yolo4.data.coco_json import CocoDetection
from yolo4.data.load import load_dataset
from yolo4.evaluation.coco import compute_coco_metrics
from yolo4.evaluation.evaluator import build_coco_ground_truth, get_category_ids

INPUT_SIZE = 320
PEER_RECIPES: dict[str, dict[str, Any]] = {
    "shipped": {"epochs": 60},
    "tuned": {
        "epochs": 30,
        "batch": 8,
        "nbs": 8,
        "optimizer": "AdamW",
        "lr0": 0.002,
        "warmup_epochs": 1,
        "warmup_bias_lr": 0,
        "val": False,
    },
}


def get_peer_device_settings(device: str) -> dict[str, Any]:
    return {"device": "cpu"} if device == "cpu" else {"device": 0, "amp": "bf16"}


def measure_peer_accuracy(
    benchmark: BenchmarkContext, data: Path, recipe: str, device: str, **overrides: Any
) -> float:
    """Train the peer, log its test AP, and return its training time in seconds."""
    dataset = load_dataset(data)
    settings = PEER_RECIPES[recipe] | get_peer_device_settings(device) | overrides
    dataset_config = str(benchmark.write_yolo_dataset(dataset))
    weights, usage = benchmark.run_peer(
        "train", "yolo11n.yaml", data=dataset_config, imgsz=INPUT_SIZE, **settings
    )

    test_split = dataset.get_split("test")
    image_paths = [str(image.path) for image in test_split.images]
    predictions, _ = benchmark.run_peer("predict", weights, image_paths, imgsz=INPUT_SIZE)
    category_ids = get_category_ids(test_split, dataset.classes)
    detections = []
    for image, rows in zip(test_split.images, predictions, strict=True):
        for x1, y1, x2, y2, score, label in rows:
            category_id = category_ids[dataset.classes[int(label)]]
            detections.append(
                CocoDetection(image.id, category_id, (x1, y1, x2 - x1, y2 - y1), score)
            )
    ground_truth = build_coco_ground_truth(test_split, dataset.classes)
    ap = compute_coco_metrics(ground_truth, detections, "pycocotools")["AP"]
    benchmark.log_result("peer accuracy", data=data.name, recipe=recipe, AP=ap, **usage._asdict())
    return usage.seconds


def measure_yolo4_accuracy(
    benchmark: BenchmarkContext,
    data: Path,
    time_fraction: float,
    peer_seconds: float,
    seed_count: int,
    device: str,
) -> None:
    """Train `small` for `time_fraction` of `peer_seconds` with each seed, and log the test AP."""
    time_limit_seconds = time_fraction * peer_seconds
    settings = [
        f"data.size={INPUT_SIZE}",
        f"train.minutes={time_limit_seconds / 60}",
        f"device={device}",
    ]
    evaluation_overrides = {"inference.scorer": "pycocotools", "device": device}
    aps, usages = [], []
    for seed in range(seed_count):
        run_directory = benchmark.make_directory()
        arguments = ["--data", data, "--out", run_directory, *settings, f"seed={seed}"]
        usages.append(run_yolo4("train", "small", *arguments))
        weights = run_directory / "last.safetensors"
        aps.append(
            yolo4.evaluate(weights, data, split="test", overrides=evaluation_overrides)["AP"]
        )
    benchmark.log_result(
        "accuracy",
        data=data.name,
        time_fraction=time_fraction,
        time_limit_seconds=time_limit_seconds,
        max_seconds=max(usage.seconds for usage in usages),
        AP=statistics.mean(aps),
        AP_per_seed=[round(ap, 3) for ap in aps],
        peak_gb=max(usage.peak_gb for usage in usages),
    )
