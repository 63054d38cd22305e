"""Prediction latency on a CPU, from an image file to boxes, after warmup."""

import gc
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat

import yolo4
from benchmarks.harness import BenchmarkContext, run_timed, run_yolo4
from yolo4.config.loading import load_config
from yolo4.data.classes import COCO_CLASSES, COCO_IDS
from yolo4.device import DTYPES, choose_device, get_training_dtype
from yolo4.inference.detector import Detector
from yolo4.models.factory import build_seeded_model
from yolo4.serialization.bundle import ModelBundle

Timer = Callable[[], float]  # returns the median latency of one round, in milliseconds
ROUND_COUNT = 7
WARMUP_CALLS = 10
CALLS_PER_ROUND = WARMUP_CALLS + 40
OPENCV_SCRIPT = f"""
import statistics, sys, time
import cv2
cfg, weights, image_path, result_path = sys.argv[1:]
model = cv2.dnn.DetectionModel(cv2.dnn.readNetFromDarknet(cfg, weights))
model.setInputParams(1 / 255, (416, 416), swapRB=True)
seconds = []
for _ in range({CALLS_PER_ROUND}):
    start_time = time.perf_counter()
    model.detect(cv2.imread(image_path), 0.25, 0.6)
    seconds.append(time.perf_counter() - start_time)
open(result_path, "w").write(str(1000 * statistics.median(seconds[{WARMUP_CALLS}:])))
"""


def measure_tiny(
    benchmark: BenchmarkContext, image_path: Path, weights: Path, cfg: Path, opencv_python: Path
) -> None:
    """Time yolov4-tiny against OpenCV: in float32, and in bf16 if the CPU supports it."""

    def time_opencv() -> float:
        result_path = benchmark.make_directory() / "milliseconds.txt"
        run_timed(opencv_python, "-c", OPENCV_SCRIPT, cfg, weights, image_path, result_path)
        return float(result_path.read_text())

    timers: dict[str, Timer] = {"opencv": time_opencv}
    precisions = ["fp32"]
    if get_training_dtype("auto", choose_device("cpu")) == DTYPES["bf16"]:
        precisions.append("bf16")
    for precision in precisions:
        overrides = {"device": "cpu", "inference.precision": precision}
        detector = yolo4.load(weights, cfg=cfg, overrides=overrides)
        timers[precision] = partial(_time_detector, detector, image_path)
    cold_seconds = min(
        run_yolo4("predict", weights, image_path, "--out", benchmark.make_directory()).seconds
        for _ in range(3)
    )
    latencies = _run_interleaved(timers)
    benchmark.log_result("prediction", model="yolov4-tiny", cold_seconds=cold_seconds, **latencies)


def measure_small(benchmark: BenchmarkContext, image_path: Path) -> None:
    """Time `small` against the peer. All models are untrained, and detect none of 80 classes."""
    config = load_config("small", {"device": "cpu", "model.head.anchors": [[[32, 32]] * 3] * 3})
    model = build_seeded_model(config, len(COCO_CLASSES))
    detector = Detector(ModelBundle(model, config, COCO_CLASSES, list(COCO_IDS)))

    def time_peer(name: str) -> float:
        image_paths = [str(image_path)] * CALLS_PER_ROUND
        seconds, _ = benchmark.run_peer(
            "latency", f"{name}.yaml", image_paths, imgsz=640, device="cpu"
        )
        return _compute_median_ms(seconds)

    timers: dict[str, Timer] = {name: partial(time_peer, name) for name in ("yolo11n", "yolo26n")}
    timers["fp32"] = partial(_time_detector, detector, image_path)
    benchmark.log_result("prediction", model="small", **_run_interleaved(timers))


def _run_interleaved(timers: dict[str, Timer]) -> dict[str, float]:
    """Return each timer's median. They are interleaved to cancel drift in machine speed."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUND_COUNT)]
    return {f"{name}_ms": statistics.median(times[name] for times in rounds) for name in timers}


def _time_detector(detector: Detector, image_path: Path) -> float:
    call = partial(detector.predict, image_path)
    return _compute_median_ms(repeat(call, gc.enable, number=1, repeat=CALLS_PER_ROUND))


def _compute_median_ms(seconds: list[float]) -> float:
    return 1000 * statistics.median(seconds[WARMUP_CALLS:])
