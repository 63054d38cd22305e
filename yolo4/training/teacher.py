"""The teacher model of knowledge distillation."""

import torch
from torch import Tensor

from yolo4.config.schema import LossConfig
from yolo4.data.classes import match_classes
from yolo4.errors import UserError
from yolo4.inference.backends.factory import build_reference_backend
from yolo4.log import log_warning
from yolo4.losses.distillation import DistillationTargets, make_distillation_targets
from yolo4.serialization.load import load_inference_model
from yolo4.structures.head_outputs import Predictions


def check_teacher_is_trusted(config: LossConfig, trust_code: bool) -> None:
    """Reject a `loss.teacher` that names external code, unless `trust_code` is True."""
    if config.teacher and not trust_code:
        load_inference_model(config.teacher)


class Teacher:
    """Predicts distillation targets for the student's `classes`, which it matches by name.

    Args:
        path: A model that has passed `check_teacher_is_trusted`.
        device: The student's device. The teacher uses it, and `dtype`, if its backend can.

    Raises:
        UserError: If the teacher has none of the `classes`.
    """

    def __init__(self, path: str, classes: list[str], device: torch.device, dtype: torch.dtype):
        model = load_inference_model(path, trust_code=True)
        if not (name_mapping := match_classes(model.classes, classes)):
            raise UserError(f"loss.teacher: {path} has none of the data's classes.")
        teacher_indices = {
            student_name: model.classes.index(teacher_name)
            for teacher_name, student_name in name_mapping.items()
        }
        if missing_classes := [name for name in classes if name not in teacher_indices]:
            log_warning(f"loss.teacher lacks these classes: {', '.join(missing_classes)}.")
        self.class_indices = torch.tensor(
            [teacher_indices.get(name, -1) for name in classes], device=device
        )
        self.backend = build_reference_backend(model, device, dtype)

    @torch.no_grad()
    def predict_targets(self, images: Tensor) -> DistillationTargets:
        """Return the targets for [B, 3, H, W] `images` in 0..1, on their device."""
        predictions = self.backend.predict(images)
        boxes = predictions.boxes.to(images.device)
        scores = predictions.scores.to(images.device)
        return make_distillation_targets(Predictions(boxes, scores), self.class_indices)
