"""`yolo4 doctor`: this machine's versions and resources, and a probe of each acceleration."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import cv2
import numpy as np
import torch

from yolo4.config.schema import Config
from yolo4.data.load import open_training_dataset
from yolo4.device import choose_device
from yolo4.inference.backends import acceleration as inference_acceleration
from yolo4.models.anchors import resolve_anchors
from yolo4.probe.environment import describe_environment
from yolo4.probe.measurement import EAGER_CANDIDATE, Candidate, Workload
from yolo4.probe.selection import Acceleration, RunLength, Selector
from yolo4.serialization.load import load_inference_model
from yolo4.system import count_cores, get_available_memory, get_available_shared_memory
from yolo4.training import acceleration as training_acceleration
from yolo4.training.workload import MAX_IMAGE_COUNT, TrainingWorkload

COLUMNS = ("workload", "candidate", "status", "step (ms)", "start-up (s)", "selected", "details")


@dataclass(frozen=True)
class DoctorRow:
    workload: str  # training or inference
    candidate: str  # eager, or the enabled accelerations
    status: str  # a probe's status, off or unavailable
    selected: bool = False  # by a run that is long enough to amortize any start-up
    message: str = ""
    step_seconds: float | None = None
    startup_seconds: float | None = None
    relative_errors: dict[str, float] = field(default_factory=dict)

    def format_cells(self) -> list[str]:
        errors = ", ".join(f"{name} {error:.1g}" for name, error in self.relative_errors.items())
        return [
            self.workload,
            self.candidate,
            self.status,
            "" if self.step_seconds is None else f"{1000 * self.step_seconds:.1f}",
            "" if self.startup_seconds is None else f"{self.startup_seconds:.1f}",
            "yes" if self.selected else "",
            self.message or (errors and f"relative errors: {errors}"),
        ]


@dataclass(frozen=True)
class DoctorReport:
    """The result of `yolo4.doctor`. `str(report)` is the table that the command prints.

    Attributes:
        environment: This machine's versions and resources, by name.
        accelerations: One row for each workload and candidate, with its `status`, `selected`,
            `step_seconds`, `startup_seconds` and `relative_errors`.
    """

    environment: dict[str, str]
    accelerations: list[DoctorRow]

    def to_json(self) -> dict[str, object]:
        """Return the JSON-serializable report that `yolo4 doctor --json` prints."""
        return asdict(self)

    def __str__(self) -> str:
        """Return Markdown that also reads well as plain text."""
        rows = [list(COLUMNS), *(row.format_cells() for row in self.accelerations)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        widths[-1] = len(COLUMNS[-1])
        rows.insert(1, ["-" * width for width in widths])
        table = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        environment = (f"- {name}: {value}" for name, value in self.environment.items())
        return "\n".join([*environment, "", *table])


def diagnose_machine(config: Config, trust_code: bool = False) -> DoctorReport:
    """Probe `config` on generated images, and replace the cached results for it."""
    device = choose_device(config.device)
    data_config = config.data.model_copy(update={"path": None, "generate": MAX_IMAGE_COUNT})
    with open_training_dataset(data_config) as dataset:
        split = dataset.get_split("train")
        classes = dataset.classes
        config = resolve_anchors(config, split)
        if config.loss.teacher:  # the teacher and the student need common classes
            teacher = load_inference_model(config.loss.teacher, trust_code=trust_code)
            classes = [*teacher.classes, *classes]
        rows = _probe_workload(
            "training",
            TrainingWorkload(config, split, classes, device, config.train.batch),
            training_acceleration.list_accelerations(config.train, device),
        )
    rows += _probe_workload(
        "inference",
        inference_acceleration.InferenceWorkload(config, len(classes), device, batch_size=1),
        inference_acceleration.list_accelerations(config, device),
    )
    return DoctorReport(_describe_machine(config, device), rows)


def _probe_workload(
    name: str, workload: Workload, accelerations: Sequence[Acceleration]
) -> list[DoctorRow]:
    # `on` is probed as well, so that it is verified.
    enabled = [item._replace(setting="auto") for item in accelerations if item.setting != "off"]
    selector = Selector(workload, RunLength(), refresh_cache=True)
    selected = selector.select(enabled, always_measure_eager=True)
    rows = [
        DoctorRow(
            name,
            _format_candidate(candidate),
            result.status,
            candidate == selected and result.status == "ok",
            result.message,
            result.step_seconds if result.status == "ok" else None,
            result.startup_seconds if result.status == "ok" else None,
            result.relative_errors,
        )
        for candidate, result in selector.records
    ]
    for acceleration in accelerations:
        reason = acceleration.unavailable_reason
        if reason or acceleration.setting == "off":
            status = "unavailable" if reason else "off"
            label = _format_candidate((acceleration.key,))
            rows.append(DoctorRow(name, label, status, message=reason))
    return rows


def _format_candidate(candidate: Candidate) -> str:
    if candidate == EAGER_CANDIDATE:
        return "eager"
    return " + ".join(key.partition(".")[2] for key in candidate)


def _describe_machine(config: Config, device: torch.device) -> dict[str, str]:
    description = describe_environment(device) | {
        "numpy": np.__version__,
        "opencv": cv2.__version__,
        "platform": platform.platform(),
        "cores": str(count_cores()),
        "available_memory": f"{get_available_memory() / 2**30:.1f} GiB",
        "available_shared_memory": f"{get_available_shared_memory() / 2**30:.2f} GiB",
    }
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        description["gpu_memory"] = f"{total_bytes / 2**30:.1f} GiB"
        description["gpu_count"] = str(torch.cuda.device_count())
    width, height = config.data.input_size
    return description | {"input": f"{width}x{height}, training batch {config.train.batch}"}
