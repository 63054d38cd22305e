import logging
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import yolo4
from tests.helpers import build_model_from_cfg, build_random_model
from yolo4.data.images import read_image
from yolo4.exporters import onnx_export
from yolo4.models import ConvNormAct, CoupledHead
from yolo4.serialization.load import load_torch_model
from yolo4.serialization.safetensors_io import save_weights

SMALL_CFG = (
    "[net]\nwidth=64\nheight=64\nchannels=3\n"
    "[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
    "[convolutional]\nfilters=8\nactivation=linear\n"
    "[yolo]\nmask=0\nanchors=10,14\nclasses=3\nnum=1\n"
)


class TiedHead(CoupledHead):
    """All levels share their last hidden block and their output layer."""

    def __init__(self, spec):
        super().__init__(spec)
        shared_block = ConvNormAct(16, 16, 1, "relu")
        shared_output_layer = nn.Conv2d(16, self.levels[0].predict.out_channels, 1)
        for level, in_channels in zip(self.levels, spec.in_channels, strict=True):
            level.hidden = nn.Sequential(ConvNormAct(in_channels, 16, 1, "relu"), shared_block)
            level.predict = shared_output_layer


@pytest.fixture(scope="module")
def nms_model_path(trained_run, tmp_path_factory):
    return yolo4.export(trained_run, "onnx", tmp_path_factory.mktemp("onnx") / "model", nms=True)


@pytest.fixture
def small_model_path():
    model = build_model_from_cfg(SMALL_CFG)._replace(classes=["disc", "square", "triangle"])
    save_weights(model, Path("small.safetensors"))
    return Path("small.safetensors")


def list_float_convolution_weights(path):
    graph = onnx.load(path).graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    return [
        node.input[1]
        for node in graph.node
        if node.op_type == "Conv" and node.input[1] in initializer_names
    ]


@pytest.mark.slow
def test_embedded_nms_gives_the_same_detections_at_any_size(trained_run, nms_model_path):
    onnx.checker.check_model(nms_model_path, full_check=True)
    data = trained_run.folder / "data"
    expected_ap = yolo4.evaluate(trained_run, data)["AP"]
    assert yolo4.evaluate(nms_model_path, data)["AP"] == pytest.approx(expected_ap, abs=0.002)
    images = data / "val/images/0000*"
    overrides = ["data.size=224x192", "nms.iou=0.3"]
    expected_results = yolo4.load(trained_run, overrides=overrides).predict(images)
    actual_results = yolo4.load(nms_model_path, overrides=overrides).predict(images)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.names == expected.names
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    assert str(Path(yolo4.__file__).parent).encode() not in nms_model_path.read_bytes()


@pytest.mark.slow
def test_trained_weights_are_recovered_from_onnx(trained_run, nms_model_path):
    expected = load_torch_model(trained_run).network.state_dict()
    torch.testing.assert_close(load_torch_model(nms_model_path).network.state_dict(), expected)


@pytest.mark.slow
def test_documented_snippet_runs_without_yolo4(trained_run, nms_model_path):
    page = (Path(__file__).parents[2] / "docs/export.md").read_text()
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (snippet,) = [code for code in snippets if "InferenceSession" in code]
    assert "yolo4" not in snippet
    assert "torch" not in snippet
    image = read_image(min((trained_run.folder / "data/val/images").iterdir()))
    Image.fromarray(np.pad(image, [(0, 0), (70, 0), (0, 0)])).save("photo.jpg")
    Path("model.onnx").symlink_to(nms_model_path)
    printed_rows = []
    exec(snippet, {"print": lambda *values: printed_rows.append(values)})
    (expected,) = yolo4.load(trained_run).predict("photo.jpg")
    assert [name for name, _, _ in printed_rows] == expected.names != []
    np.testing.assert_allclose([box for _, _, box in printed_rows], expected.boxes, atol=0.1)


@pytest.mark.slow
def test_timm_backbone_is_exported():
    model = build_random_model(
        "model.backbone.kind=timm", "model.backbone.name=test_resnet", "data.size=64"
    )
    save_weights(model, Path("model.safetensors"))
    assert yolo4.load(yolo4.export("model.safetensors", "onnx")).classes == model.classes


@pytest.mark.slow
def test_tied_layers_are_recovered_and_stay_unquantized(synthetic_dataset):
    overrides = [f"model.head.kind={__name__}:TiedHead", "model.width=0.25", "data.size=64"]
    model = build_random_model(*overrides, recipe="yolov4-tiny", classes=("disc", "square"))
    save_weights(model, Path("model.safetensors"))
    path = yolo4.export("model.safetensors", "onnx", trust_code=True)
    recovered = load_torch_model(path, trust_code=True)
    torch.testing.assert_close(recovered.network.state_dict(), model.network.state_dict())
    path = yolo4.export(
        path, "onnx", precision="int8", data=synthetic_dataset, tolerance=1, trust_code=True
    )
    assert len(list_float_convolution_weights(path)) == len(model.network.head.levels)


def test_fp16_export_keeps_recoverable_weights_and_no_local_paths(small_model_path):
    path = yolo4.export(small_model_path, "onnx", precision="fp16")
    expected = load_torch_model(small_model_path).network.state_dict()
    actual = load_torch_model(path).network.state_dict()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert str(Path(yolo4.__file__).parent).encode() not in path.read_bytes()


def test_int8_export_skips_the_output_layer_and_leaves_logging_unchanged(
    small_model_path, synthetic_dataset, monkeypatch, capfd
):
    monkeypatch.setattr(logging.root, "handlers", [])
    path = yolo4.export(
        small_model_path, "onnx", precision="int8", data=synthetic_dataset, tolerance=1
    )
    assert list_float_convolution_weights(path) == ["network.head.levels.0.predict.weight"]
    assert logging.root.handlers == []
    captured = capfd.readouterr()
    assert f"Wrote {path}" in captured.out
    assert [line for line in captured.err.splitlines() if not line.startswith("note: ")] == []


def test_embedded_nms_that_suppresses_nothing_fails_verification(small_model_path, monkeypatch):
    template = onnx_export.NMS_GRAPH_TEMPLATE.replace("nms_limit, max_iou,", "nms_limit, one,")
    template = template.replace("int64[1] nms_last", "float[1] one = {{1.0}}, int64[1] nms_last")
    monkeypatch.setattr(onnx_export, "NMS_GRAPH_TEMPLATE", template)
    with pytest.raises(yolo4.UserError, match="difference is over"):
        yolo4.export(small_model_path, "onnx", "model", nms=True)
