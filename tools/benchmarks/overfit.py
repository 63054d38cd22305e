"""An overfitting check: a model that cannot fit eight images has a bug."""

from dataclasses import replace
from pathlib import Path

import yolo4
from benchmarks.harness import BenchmarkContext, run_yolo4
from yolo4.data.load import load_dataset

IMAGE_COUNT = 8  # one batch, so that an epoch is one step
INPUT_SIZE = 256
STEP_COUNT = 150


def measure_overfitting(benchmark: BenchmarkContext, data: Path, recipe: str, device: str) -> None:
    """Train `recipe` on a few images without augmentation, and log its AP50 on those images."""
    dataset = load_dataset(data)
    subset = dataset.get_split("train").subset(range(IMAGE_COUNT))
    dataset_config = benchmark.write_yolo_dataset(
        replace(dataset, splits={"train": subset, "val": subset})
    )
    run_directory = benchmark.make_directory()
    settings = [f"data.size={INPUT_SIZE}", f"train.epochs={STEP_COUNT}", "augment.enabled=off"]
    settings.append(f"device={device}")
    usage = run_yolo4("train", recipe, "--data", dataset_config, "--out", run_directory, *settings)
    metrics = yolo4.evaluate(run_directory / "last.safetensors", dataset_config)
    benchmark.log_result(
        "overfit", recipe=recipe, data=data.name, AP50=metrics["AP50"], seconds=usage.seconds
    )
