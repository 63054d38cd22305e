import subprocess
import sys

import pytest

import yolo4

CHECK_OPTIONS_SCRIPT = """
import sys
from pathlib import Path
from yolo4.exporters.formats import EXPORTERS
from yolo4.exporters.options import ExportOptions

for format in EXPORTERS:
    options = ExportOptions(format, "fp32", False, False, None)
    options.check_keys(["data.size"])
    options.resolve_paths(Path("model"))
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "onxx"}, "Did you mean onnx"),
        ({"format": "darknet", "precision": "fp16"}, "darknet has fp32"),
        ({"format": "pt2", "overrides": ["inference.flip=on"]}, "cannot be set for an export"),
        ({"format": "darknet", "overrides": ["nms.iou=0.5"]}, "nms.iou cannot be set"),
        ({"format": "pt2", "nms": True}, "--nms is for --format onnx"),
        ({"format": "onnx", "precision": "int8"}, "give --data"),
        ({"format": "onnx", "tolerance": 0.1}, "needs --data"),
        ({"format": "onnx", "nms": True, "overrides": ["nms.kind=diou"]}, "greedy NMS only"),
    ],
)
def test_unsupported_option_is_rejected(trained_run, arguments, message):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.export(trained_run, **arguments)


def test_options_are_checked_without_importing_torch():
    subprocess.run([sys.executable, "-c", CHECK_OPTIONS_SCRIPT], check=True)
