"""Shared benchmark infrastructure: timed subprocesses, temporary directories and results."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import matplotlib
import numpy as np
import psutil

from yolo4.data.dataset import DatasetSplit, DetectionDataset

ULTRALYTICS_RUNNER = Path(__file__).with_name("ultralytics_runner.py")
YOLO_LABEL_FORMAT = "%d %f %f %f %f"


class ResourceUsage(NamedTuple):
    seconds: float  # wall-clock time, including start-up
    peak_gb: float  # resident memory


def run_timed(*command: object) -> ResourceUsage:
    """Run `command` and return its resource usage. Raise a RuntimeError if it fails."""
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        with ThreadPoolExecutor(1) as pool:
            peak_gb = pool.submit(_poll_peak_memory_gb, process)
            exit_code = process.wait()
            seconds = time.perf_counter() - start_time
        if exit_code:
            output.seek(0)
            raise RuntimeError(f"{command[:4]} failed:\n{output.read()[-2000:]}")
    return ResourceUsage(seconds, peak_gb.result())


def _poll_peak_memory_gb(process: subprocess.Popen) -> float:
    """Read Linux's VmHWM until `process` exits. getrusage's peak is inherited from the parent."""
    peak_gb = 0.0
    while process.returncode is None:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_gb = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9
        time.sleep(0.1)
    return peak_gb


def run_yolo4(*arguments: object) -> ResourceUsage:
    """Run the yolo4 command with `arguments`, and return its resource usage."""
    return run_timed(sys.executable, "-m", "yolo4", *arguments)


def repeat_split(split: DatasetSplit, count: int) -> DatasetSplit:
    """Return a split that lists each image file, with its annotations, `count` times."""
    names = ("boxes", "labels", "crowd", "areas")
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(split, name)] * count) for name in names
    }
    return replace(
        split,
        images=split.images * count,
        image_indices=np.concatenate(
            [split.image_indices + copy_index * len(split) for copy_index in range(count)]
        ),
        **columns,
    )


@dataclass
class BenchmarkContext:
    """The state that all benchmarks share. On exit, it removes its temporary directories."""

    peer_python: Path | None  # an interpreter that has Ultralytics
    results_path: Path
    temporary_root: Path = field(
        default_factory=lambda: Path(tempfile.mkdtemp(prefix="yolo4-benchmark-"))
    )

    def __enter__(self) -> Self:
        self.results_path.parent.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.temporary_root)

    def make_directory(self) -> Path:
        """Return a new, empty temporary directory."""
        return Path(tempfile.mkdtemp(dir=self.temporary_root))

    def log_result(self, benchmark: str, **values: Any) -> None:
        """Print one line of JSON, and append it to the results file."""
        rounded_values = {
            key: float(f"{value:.4g}") if isinstance(value, float) else value
            for key, value in values.items()
        }
        line = json.dumps({"benchmark": benchmark} | rounded_values)
        print(line, flush=True)
        with self.results_path.open("a") as file:
            file.write(line + "\n")

    def run_peer(
        self, task: str, model: str, image_paths: Sequence[str] = (), **settings: Any
    ) -> tuple[Any, ResourceUsage]:
        """Run a task of ultralytics_runner.py with Ultralytics' `settings`. Return its result."""
        if self.peer_python is None:
            raise SystemExit("This needs --peer: a Python that has ultralytics==8.4.190.")
        directory = self.make_directory()
        job_path, result_path = directory / "job.json", directory / "result.json"
        job = {
            "task": task,
            "model": model,
            "image_paths": image_paths,
            "settings": settings | {"project": str(directory)},
            "thread_count": psutil.cpu_count(logical=False),
            "font_path": f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf",
            "result_path": str(result_path),
        }
        job_path.write_text(json.dumps(job))
        usage = run_timed(self.peer_python, ULTRALYTICS_RUNNER, job_path)
        return json.loads(result_path.read_text()), usage

    def write_yolo_dataset(
        self, dataset: DetectionDataset, train_copy_count: int = 1, val_copy_count: int = 1
    ) -> Path:
        """Copy `dataset` in YOLO format to a directory that the peer may write to.

        Each image is written as many times as its split's copy count. Return the data.yaml.
        """
        root = self.make_directory()
        dataset_config: dict[str, Any] = {}
        for name, copy_count in {"train": train_copy_count, "val": val_copy_count}.items():
            _write_yolo_split(repeat_split(dataset.get_split(name), copy_count), root / name)
            dataset_config[name] = str(root / name / "images")
        dataset_config["names"] = dataset.classes
        (root / "data.yaml").write_text(json.dumps(dataset_config))
        return root / "data.yaml"


def _write_yolo_split(split: DatasetSplit, directory: Path) -> None:
    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    for index, image in enumerate(split.images):
        shutil.copyfile(image.path, directory / "images" / f"{index}{image.path.suffix}")
        box_mask = (split.image_indices == index) & ~split.crowd
        normalized_boxes = split.boxes[box_mask] / np.tile([image.width, image.height], 2)
        top_left, bottom_right = np.hsplit(normalized_boxes, 2)
        centers, sizes = (top_left + bottom_right) / 2, bottom_right - top_left
        rows = np.column_stack([split.labels[box_mask], centers, sizes])
        np.savetxt(directory / "labels" / f"{index}.txt", rows, YOLO_LABEL_FORMAT)
