from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import yolo4
from tests.helpers import train_small_model
from tests.training.helpers import have_equal_weights
from yolo4.config.loading import override_config
from yolo4.serialization.load import load_torch_model
from yolo4.serialization.safetensors_io import save_weights

pytestmark = pytest.mark.slow


def test_distillation_moves_the_student_toward_its_teacher(trained_run):
    """The teacher's boxes are too large, so the labels cannot explain a higher IoU with them."""
    teacher, data = load_torch_model(trained_run), trained_run.folder / "data"
    anchors = (np.array(teacher.config.model.head.anchors) * 1.3).tolist()
    config = override_config(teacher.config, {"model.head.anchors": anchors})
    save_weights(teacher._replace(config=config), Path("teacher.safetensors"))
    teacher_results = yolo4.load("teacher.safetensors").predict(data / "val/images")

    def measure_student_iou(*overrides):
        overrides = ["train.epochs=2", "model.width=0.5", "model.neck.kind=fpn", *overrides]
        run = yolo4.train("demo", data, overrides=overrides)
        results = yolo4.load(run, overrides=["nms.score=0.02"]).predict(data / "val/images")
        ious = [
            box_iou(torch.tensor(expected.boxes), torch.tensor(actual.boxes[: len(expected)]))
            for expected, actual in zip(teacher_results, results, strict=True)
        ]
        return torch.cat([iou.amax(1) for iou in ious if iou.numel()]).mean()

    distilled_iou = measure_student_iou("loss.teacher=teacher.safetensors", "loss.teacher_weight=3")
    assert distilled_iou > measure_student_iou() + 0.03


@pytest.mark.parametrize("nms", [False, True])
def test_onnx_file_can_be_the_teacher(trained_run, baseline_run, synthetic_dataset, nms):
    teacher_path = yolo4.export(trained_run, "onnx", nms=nms)
    run = train_small_model(synthetic_dataset, None, f"loss.teacher={teacher_path}")
    assert not have_equal_weights(baseline_run, run)
