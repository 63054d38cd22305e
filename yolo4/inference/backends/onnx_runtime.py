"""The backend for ONNX files."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from yolo4.errors import UserError, summarize_error
from yolo4.inference.backends.base import InferenceBackend, to_input
from yolo4.inference.postprocess import BatchedDetections
from yolo4.serialization.bundle import ExportedModel
from yolo4.serialization.onnx_import import (
    INPUT_NAME,
    NMS_OUTPUT_NAME,
    create_session_options,
    import_onnxruntime,
)
from yolo4.structures.head_outputs import Predictions


class _Session(NamedTuple):
    session: Any
    initializers: dict[str, Any]  # the session does not own their memory

    def run(self, images: Tensor) -> dict[str, Tensor]:
        names = [output.name for output in self.session.get_outputs()]
        inputs = {INPUT_NAME: images.to("cpu", torch.float32).contiguous().numpy()}
        return dict(zip(names, map(torch.from_numpy, self.session.run(names, inputs)), strict=True))


class OnnxRuntimeBackend(InferenceBackend):
    """Runs on the CPU. With embedded NMS, `predict` returns one prediction for each detection."""

    name = "onnxruntime"

    def __init__(self, model: ExportedModel, device: torch.device, dtype: torch.dtype | None):
        self.config = model.config
        self._class_count = len(model.classes)
        self._has_nms = model.has_nms
        if model.has_nms and not model.config.nms.is_plain_greedy:
            raise UserError(
                "This model has embedded greedy NMS, so it needs nms.kind=greedy nms.voting=off."
            )
        self._get_session = lru_cache(maxsize=1)(partial(_create_session, model.contents[".onnx"]))
        if not model.has_nms:  # otherwise the session depends on each call's thresholds
            self._get_session()

    def predict(self, images: Tensor) -> Predictions:
        if not self._has_nms:
            return Predictions(**self._get_session().run(images))
        detections = self._run_with_nms(images, min_score=0.0)
        scores = one_hot(detections.labels, self._class_count) * detections.scores[..., None]
        return Predictions(detections.boxes, scores)

    def detect(self, pixels: Tensor, min_score: float) -> BatchedDetections:
        if self._has_nms:
            return self._run_with_nms(to_input(pixels), min_score)
        return super().detect(pixels, min_score)

    def _run_with_nms(self, images: Tensor, min_score: float) -> BatchedDetections:
        nms = self.config.nms
        session = self._get_session(min_score=min_score, max_iou=nms.iou)
        rows = session.run(images)[NMS_OUTPUT_NAME][:, : nms.max_detections]
        scores = rows[..., 4]
        return BatchedDetections(rows[..., :4], scores, rows[..., 5].long(), scores > 0)


def _create_session(content: bytes, **constants: float) -> _Session:
    """Return a session in which `constants` replace the initializers of the same names."""
    runtime = import_onnxruntime()
    options = create_session_options()
    options.intra_op_num_threads = torch.get_num_threads()
    # Between runs, spinning threads would take the cores from resizing and NMS.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    initializers = {}
    for name, value in constants.items():
        initializers[name] = runtime.OrtValue.ortvalue_from_numpy(np.array([value], np.float32))
        options.add_initializer(name, initializers[name])
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(f"onnxruntime cannot run the model: {summarize_error(error)}.") from None
    return _Session(session, initializers)
