import copy
import json
import re
from pathlib import Path

import onnx
import pytest
import torch

import yolo4
from tests.helpers import build_random_model, run_command, run_with_file_size_limit
from yolo4.exporters.formats import EXPORTERS, SafetensorsExporter
from yolo4.exporters.torch_export import METADATA_FILE
from yolo4.serialization.safetensors_io import save_weights

MAX_SIZE_RATIOS = {"fp32": 1.1, "fp16": 0.6, "int8": 0.4}


@pytest.fixture(scope="module")
def source_ap(trained_run):
    return yolo4.evaluate(trained_run, trained_run.folder / "data")["AP"]


def save_random_model(*overrides, classes=("cat", "dog")):
    path = Path("source.safetensors")
    model = build_random_model("data.size=64", "model.width=0.25", *overrides, classes=classes)
    save_weights(model, path)
    return path


@pytest.mark.parametrize(
    ("format", "precision", "tolerance"),
    [
        ("safetensors", "fp32", 0),
        ("safetensors", "fp16", 0.002),
        ("darknet", "fp32", 1e-6),
        pytest.param("onnx", "fp32", 0.002, marks=pytest.mark.slow),
        pytest.param("onnx", "fp16", 0.005, marks=pytest.mark.slow),
        pytest.param("onnx", "int8", 0.015, marks=pytest.mark.slow),
    ],
)
def test_export_preserves_ap(trained_run, source_ap, format, precision, tolerance, capsys):
    data = trained_run.folder / "data"
    path = yolo4.export(trained_run, format, "out/model", precision=precision, data=data)
    assert "scores differ by at most" in capsys.readouterr().out
    assert yolo4.evaluate(path, data)["AP"] == pytest.approx(source_ap, abs=tolerance)
    size_ratio = path.stat().st_size / (trained_run.folder / "best.safetensors").stat().st_size
    assert size_ratio < MAX_SIZE_RATIOS[precision]
    assert not list(path.parent.glob(".*"))
    if format == "onnx":  # OpenVINO miscomputes Pad nodes in a quantized graph
        assert "Pad" not in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.slow
def test_pt2_export_preserves_ap_and_stores_metadata(trained_run, source_ap, capsys):
    path = yolo4.export(trained_run, "pt2", "model.pt2", data=trained_run.folder / "data")
    exported_ap = float(re.search(r"([\d.]+) after", capsys.readouterr().out)[1])
    assert exported_ap == pytest.approx(source_ap, abs=0.002)
    extra_files = {METADATA_FILE: ""}
    torch.export.load(path, extra_files=extra_files)
    metadata = json.loads(extra_files[METADATA_FILE])
    assert json.loads(metadata["classes"]) == yolo4.load(trained_run).classes
    assert str(Path(yolo4.__file__).parent).encode() not in path.read_bytes()


def test_new_format_needs_only_a_class_and_a_table_entry(monkeypatch):
    class CustomExporter(SafetensorsExporter):
        suffixes = (".custom",)

    monkeypatch.setitem(EXPORTERS, "custom", CustomExporter())
    path = yolo4.export(save_random_model(), "custom", "model")
    assert path.name == "model.custom"
    assert yolo4.load(path).classes == ["cat", "dog"]


def test_files_with_different_outputs_are_not_kept(trained_run, monkeypatch):
    write = SafetensorsExporter.write

    def write_perturbed_model(exporter, model, *arguments):
        network = copy.deepcopy(model.network)
        network.head.get_output_layers()[1].bias.data += 0.05
        write(exporter, model._replace(network=network), *arguments)

    monkeypatch.setattr(SafetensorsExporter, "write", write_perturbed_model)
    with pytest.raises(yolo4.UserError, match="difference is over"):
        yolo4.export(trained_run, "safetensors", "model")
    assert not list(Path().iterdir())


def test_ap_drop_over_the_tolerance_is_rejected(synthetic_dataset):
    path = save_random_model(classes=("disc", "square", "triangle"))
    with pytest.raises(yolo4.UserError, match="AP drops"):
        yolo4.export(path, "darknet", "model", data=synthetic_dataset, tolerance=-0.1)


@pytest.mark.slow
def test_command_exports_and_never_overwrites(trained_run):
    arguments = ("export", trained_run.folder, "--format", "darknet", "--out", "v1.2")
    assert run_command(*arguments).returncode == 0
    assert {path.name for path in Path().iterdir()} == {"v1.2.cfg", "v1.2.weights", "v1.2.names"}
    assert "already exists" in run_command(*arguments).stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", ["pt2", "safetensors", "darknet"])
def test_failed_write_prints_one_error_line_and_leaves_no_file(trained_run, format):
    result = run_with_file_size_limit(100_000, "export", trained_run.folder, "--format", format)
    assert result.returncode == 1
    assert re.fullmatch(r"error: runs/export/model\.\w+: cannot be written: .*\n", result.stderr)
    assert not list(Path().iterdir())


def test_relu6_is_not_exported_to_darknet():
    with pytest.raises(yolo4.UserError, match="computes zeros for relu6"):
        yolo4.export(save_random_model("model.neck.activation=relu6"), "darknet")


def test_darknet_export_writes_each_class_on_one_line_and_warns_of_nms_settings(capsys):
    path = yolo4.export(save_random_model("nms.iou=0.3", classes=("red\r\nfox", "dog")), "darknet")
    assert path.with_suffix(".names").read_bytes() == b"red fox\ndog\n"
    assert "do not store the model's nms settings" in capsys.readouterr().err
