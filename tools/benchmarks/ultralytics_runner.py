"""Runs Ultralytics, the benchmarks' peer, through its public API in a separate environment.

Usage: PEER_PYTHON ultralytics_runner.py JOB.json. The job's `task` is a key of TASKS, and the
result is written as JSON to the job's `result_path`.
"""

import itertools
import json
import os
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


class StopTraining(Exception):
    """Exits Ultralytics' training loop once a measurement is complete."""


def train_model(model: Any, job: dict[str, Any]) -> str:
    """Train from scratch, and return the path of the last weights."""
    import torch

    # By default, Ultralytics leaves one core idle when it trains on a CPU.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(job["thread_count"]))
    model.train(pretrained=False, plots=False, **{"cache": "ram"} | job["settings"])
    return str(model.trainer.last)


def predict_images(model: Any, job: dict[str, Any]) -> list[list[list[float]]]:
    """Return, for each image, rows of x1, y1, x2, y2, score and class."""
    return [
        model.predict(path, conf=0.001, verbose=False, **job["settings"])[0].boxes.data.tolist()
        for path in job["image_paths"]
    ]


def measure_latency(model: Any, job: dict[str, Any]) -> list[float]:
    """Return the seconds from file to boxes, for each image."""
    import torch

    seconds = []
    for path in job["image_paths"]:
        torch.set_num_threads(job["thread_count"])
        start_time = time.perf_counter()
        model.predict(path, verbose=False, **job["settings"])
        seconds.append(time.perf_counter() - start_time)
    return seconds


def measure_loader(model: Any, job: dict[str, Any]) -> list[float]:
    """Return the loader's images per second on one core, without and with conversion to floats."""
    results = []

    def measure_throughput(batches: Any, convert: Any) -> float:
        throughputs = []
        for _ in range(3):
            image_count = 0
            start_time = time.perf_counter()
            while time.perf_counter() < start_time + 1.5:
                image_count += len(convert(next(batches)["img"]))
            throughputs.append(image_count / (time.perf_counter() - start_time))
        return statistics.median(throughputs)

    def on_train_start(trainer: Any) -> None:
        import cv2
        import torch

        torch.set_num_threads(1)
        cv2.setNumThreads(1)
        batches = itertools.chain.from_iterable(itertools.repeat(trainer.train_loader))
        for _ in range(16):  # the first batches fill its buffer of decoded images
            next(batches)
        results.append(measure_throughput(batches, lambda images: images))
        results.append(measure_throughput(batches, lambda images: images.float().div_(255)))
        raise StopTraining

    model.add_callback("on_train_start", on_train_start)
    with suppress(StopTraining):
        train_model(model, job)
    return results


def measure_training_throughput(model: Any, job: dict[str, Any]) -> float:
    """Return the training images per second of the last epoch."""
    start_times: list[float] = []
    throughputs: list[float] = []

    def on_epoch_end(trainer: Any) -> None:
        seconds = time.perf_counter() - start_times[-1]
        throughputs.append(len(trainer.train_loader.dataset) / seconds)
        if len(throughputs) == job["settings"]["epochs"]:
            raise StopTraining

    model.add_callback("on_train_epoch_start", lambda _: start_times.append(time.perf_counter()))
    model.add_callback("on_train_epoch_end", on_epoch_end)
    with suppress(StopTraining):
        train_model(model, job)
    return throughputs[-1]


TASKS = {
    "train": train_model,
    "predict": predict_images,
    "latency": measure_latency,
    "loader": measure_loader,
    "throughput": measure_training_throughput,
}


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    result_path = Path(job["result_path"])
    config_directory = result_path.parent / "peer-config"
    # With a local font and these environment variables, Ultralytics does not use the network.
    font_path = config_directory / "Ultralytics" / "Arial.ttf"
    font_path.parent.mkdir(parents=True, exist_ok=True)
    font_path.write_bytes(Path(job["font_path"]).read_bytes())
    os.environ.update(
        YOLO_OFFLINE="1", YOLO_AUTOINSTALL="False", YOLO_CONFIG_DIR=str(config_directory)
    )
    from ultralytics import YOLO

    result = TASKS[job["task"]](YOLO(job["model"]), job)
    result_path.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
