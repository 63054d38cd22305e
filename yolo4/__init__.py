"""Train, evaluate and run YOLOv4-style object detectors."""

from yolo4.allocator import set_malloc_thresholds
from yolo4.api import (
    ablate,
    check,
    doctor,
    download,
    evaluate,
    export,
    load,
    options,
    predict,
    score,
    stylize,
    train,
    tune,
)
from yolo4.errors import UserError
from yolo4.training.callbacks import Callback, TrainingState
from yolo4.version import VERSION as __version__

__all__ = [
    "Callback",
    "TrainingState",
    "UserError",
    "__version__",
    "ablate",
    "check",
    "doctor",
    "download",
    "evaluate",
    "export",
    "load",
    "options",
    "predict",
    "score",
    "set_malloc_thresholds",
    "stylize",
    "train",
    "tune",
]
