"""The CUDA suite's correctness checks. Each raises if it fails."""

import json
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import torch

import yolo4
from benchmarks.harness import BenchmarkContext
from yolo4.config.loading import load_config
from yolo4.config.schema import Config
from yolo4.data.batches import BatchRequest, build_batch_dataset
from yolo4.data.dataset import DetectionDataset
from yolo4.data.load import load_dataset
from yolo4.data.loader import iterate_batches
from yolo4.models.anchors import resolve_anchors
from yolo4.models.factory import build_seeded_model
from yolo4.probe.measurement import EAGER_CANDIDATE, compute_relative_error
from yolo4.training.resolve import (
    resolve_step_settings,
)
from yolo4.training.train_step import AccelerationOptions, TrainStep, build_train_step
from yolo4.training.workload import TrainingWorkload

SMOKE_TEST_OVERRIDES = ["data.size=64", "train.batch=2", "model.width=0.125"]


@dataclass(frozen=True)
class CudaSuiteContext:
    benchmark: BenchmarkContext
    data: Path
    smoke_test: bool  # on the CPU, at minimal sizes

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.smoke_test else "cuda:0")

    @cached_property
    def dataset(self) -> DetectionDataset:
        return load_dataset(self.data)

    def complete_overrides(self, *overrides: str) -> list[str]:
        size_overrides = SMOKE_TEST_OVERRIDES if self.smoke_test else []
        return [*overrides, *size_overrides, f"device={self.device}"]

    def load_config(self, recipe: str, *overrides: str) -> Config:
        config = load_config(recipe, self.complete_overrides(*overrides))
        return resolve_anchors(config, self.dataset.get_split("train"))

    def build_train_step(self, config: Config, options: AccelerationOptions) -> TrainStep:
        model = build_seeded_model(config, len(self.dataset.classes))
        train_step = build_train_step(config, model, resolve_step_settings(config, self.device))
        if not self.smoke_test:
            train_step.accelerate(options)
        return train_step


def check_cpu_agreement(suite: CudaSuiteContext) -> None:
    """Compare eager float32 steps on the GPU and the CPU. `check_doctor` covers accelerations."""
    torch.backends.cudnn.allow_tf32 = False
    for assigner in ("dynamic", "iou_threshold"):
        overrides = ("data.size=160", "train.precision=fp32", f"loss.assign.kind={assigner}")
        config = suite.load_config("small", *overrides)
        dataset = suite.dataset
        expected, actual = (
            TrainingWorkload(config, dataset.get_split("train"), dataset.classes, device, 8)
            .run(EAGER_CANDIDATE)
            .outputs
            for device in (torch.device("cpu"), suite.device)
        )
        errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
        suite.benchmark.log_result("cpu agreement", assigner=assigner, **errors)
        assert errors["pixels"] == 0 and errors["loss"] < 1e-3 and errors["gradients"] < 1e-2


def check_doctor(suite: CudaSuiteContext, recipe: str, overrides: tuple[str, ...] = ()) -> None:
    report = yolo4.doctor(recipe, overrides=suite.complete_overrides(*overrides))
    for row in report.accelerations:
        suite.benchmark.log_result("doctor", recipe=recipe, **asdict(row))
    assert {row.status for row in report.accelerations} <= {"ok", "off", "unavailable"}


def check_mixed_precision(suite: CudaSuiteContext) -> None:
    precisions = ["auto"] if suite.smoke_test else ["bf16", "fp16"]
    for precision in precisions:
        overrides = [f"device={suite.device}", f"train.precision={precision}"]
        overrides.append("train.cuda_graphs=on")
        metrics = yolo4.train(
            "demo", out=suite.benchmark.make_directory(), overrides=overrides
        ).metrics
        suite.benchmark.log_result("demo", precision=precision, AP50=metrics["AP50"])
        assert metrics["AP50"] >= 0.8


def check_no_host_synchronization(suite: CudaSuiteContext) -> None:
    """Check that an fp16 step, whose loss scale depends on the gradients, does not synchronize."""
    config = suite.load_config("small", "data.size=160", "train.precision=fp16")
    train_step = suite.build_train_step(config, AccelerationOptions())
    dataset = build_batch_dataset(config, suite.dataset.get_split("train"))
    batches = iterate_batches(dataset, map(BatchRequest, range(4)), 0, suite.device)
    for step, batch in enumerate(batches):
        if step == 2 and not suite.smoke_test:  # the first steps select kernels
            torch.cuda.set_sync_debug_mode("error")
        train_step.run([batch], step, 1e-3)


def check_resume(suite: CudaSuiteContext) -> None:
    """Stop a run after its first epoch, resume it, and check that each epoch is logged once."""
    run_directory = suite.benchmark.make_directory()
    epoch_count = 4 if suite.smoke_test else 12
    overrides = [f"train.epochs={epoch_count}", "data.size=64", f"device={suite.device}"]
    overrides.append("train.cuda_graphs=on")
    command = [
        sys.executable,
        "-m",
        "yolo4",
        "train",
        "demo",
        "--out",
        str(run_directory),
        *overrides,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout or () if line.startswith("epoch"))
        process.send_signal(signal.SIGTERM)
        assert "Stopped" in process.communicate()[0]
    yolo4.train(resume=run_directory)
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    assert [round(record["epoch"]) for record in records] == list(range(1, epoch_count + 1))
    assert records[-1]["loss_box"] < records[0]["loss_box"]
