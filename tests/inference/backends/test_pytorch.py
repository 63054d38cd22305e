import numpy as np
import torch

from tests.helpers import build_random_model
from yolo4.inference.backends import pytorch
from yolo4.inference.backends.base import to_input
from yolo4.inference.backends.factory import build_backend, build_reference_backend
from yolo4.inference.detector import Detector
from yolo4.log import log_warning_once
from yolo4.models.detection_model import DeployModel


@torch.inference_mode()
def test_both_backends_predict_what_the_deploy_model_does():
    model = build_random_model("device=cpu", "model.width=0.25", "model.head.uncertainty=kl")
    images = to_input(torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8))
    expected = DeployModel(model.network)(images)
    reference_predictions = build_reference_backend(model).predict(images)
    torch.testing.assert_close(tuple(reference_predictions), expected, atol=0, rtol=0)
    optimized_predictions = build_backend(model).predict(images)
    torch.testing.assert_close(tuple(optimized_predictions), expected, atol=1e-3, rtol=1e-3)


def test_fp16_overflow_falls_back_to_fp32(monkeypatch, capsys):
    log_warning_once.cache_clear()
    model = build_random_model("device=cpu", "data.size=64", "model.width=0.25")
    level = model.network.head.levels[0]
    level.hidden.norm.weight.data *= 1e6
    level.predict.weight.data /= 1e6
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    (expected,) = Detector(model, 0.001).predict(image)
    monkeypatch.setattr(pytorch, "get_inference_dtype", lambda *_: torch.float16)
    (actual,) = Detector(model, 0.001).predict(image)
    assert len(expected) > 0
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    assert "overflow fp16" in capsys.readouterr().err
