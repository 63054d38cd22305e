import pytest
import torch

from tests.helpers import build_random_model, load_config_with_anchors
from yolo4 import UserError
from yolo4.inference.backends import factory
from yolo4.inference.backends.base import InferenceBackend
from yolo4.inference.detector import Detector
from yolo4.log import log_warning_once
from yolo4.serialization.bundle import ExportedModel
from yolo4.structures.head_outputs import Predictions

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)


class CpuBackend(InferenceBackend):
    name = "constant"

    def __init__(self, model, device, dtype):
        self.config = model.config
        self.placement = (device, dtype)

    def predict(self, images):
        return Predictions(torch.tensor([[[8.0, 8.0, 24.0, 32.0]]]), torch.tensor([[[0.1, 0.9]]]))


class GpuBackend(CpuBackend):
    supported_dtypes = (torch.float16,)

    @staticmethod
    def supports_device(device):
        return True


@pytest.fixture
def _register_backends_on_a_gpu_machine(monkeypatch):
    monkeypatch.setitem(factory.EXPORTED_MODEL_BACKENDS, "cpu_only", CpuBackend)
    monkeypatch.setitem(factory.EXPORTED_MODEL_BACKENDS, "any_device", GpuBackend)
    monkeypatch.setattr(factory, "choose_device", lambda name: CPU if name == "cpu" else GPU)


pytestmark = pytest.mark.usefixtures("_register_backends_on_a_gpu_machine")


def make_exported_model(format, *overrides):
    config = load_config_with_anchors("data.size=64", *overrides)
    return ExportedModel(format, {}, config, ["cat", "dog"], [0, 1])


def test_new_backend_needs_only_a_class_and_a_table_entry():
    (detections,) = Detector(make_exported_model("cpu_only")).predict(torch.zeros(3, 128, 128))
    assert detections.names == ["dog"]
    assert detections.boxes.tolist() == [[16, 16, 48, 64]]


@pytest.mark.parametrize(
    ("format", "overrides", "expected"),
    [
        ("cpu_only", [], (CPU, None)),
        ("any_device", [], (GPU, None)),
        ("any_device", ["device=cpu", "inference.precision=fp16"], (CPU, torch.float16)),
    ],
)
def test_backend_determines_the_supported_device_and_dtype(format, overrides, expected):
    assert factory.build_backend(make_exported_model(format, *overrides)).placement == expected


@pytest.mark.parametrize("override", ["device=cuda", "inference.precision=fp16"])
def test_unsupported_setting_is_rejected(override):
    with pytest.raises(UserError, match=f"{override}: the constant backend does not support"):
        factory.build_backend(make_exported_model("cpu_only", override))


@pytest.mark.parametrize(
    ("format", "expected"), [("cpu_only", (CPU, None)), ("any_device", (GPU, torch.float16))]
)
def test_reference_backend_falls_back_to_what_it_supports(format, expected):
    backend = factory.build_reference_backend(make_exported_model(format), GPU, torch.float16)
    assert backend.placement == expected


def test_forced_cuda_graphs_on_a_cpu_are_reported_once(capsys):
    log_warning_once.cache_clear()
    model = build_random_model("device=cpu", "model.width=0.25", "inference.cuda_graphs=on")
    for _ in range(2):
        factory.build_backend(model)
    assert capsys.readouterr().err.count("inference.cuda_graphs is not used") == 1
