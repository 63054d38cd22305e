"""Compares with OpenCV 4's Darknet importer. OpenCV 5 has none, so it runs in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import build_model_from_cfg, build_random_model, save_darknet_files
from yolo4 import UserError
from yolo4.config.loading import load_config
from yolo4.data.load import load_dataset
from yolo4.data.multiscale import resolve_start_size
from yolo4.models.detection_model import DeployModel

OPENCV4_DIRECTORY = Path(sys.prefix, "opencv4")
pytestmark = pytest.mark.skipif(
    not OPENCV4_DIRECTORY.is_dir(),
    reason=f"needs: pip install --no-deps --target {OPENCV4_DIRECTORY} 'opencv-python-headless<5'",
)
OPENCV_SCRIPT = """
import cv2, numpy as np
net = cv2.dnn.readNetFromDarknet("reference.cfg", "a.weights")
net.enableWinograd(False)
net.setInput(np.load("images.npy"))
outputs = net.forward(net.getUnconnectedOutLayersNames())
np.save("outputs.npy", np.concatenate(sorted(outputs, key=len, reverse=True)))
"""
SMALL_CFG_NAMES = ["yolo-fastest-1.1", "yolov3-tiny", "yolov4-tiny"]
OTHER_CFG_NAMES = [
    "csresnext50-panet-spp",
    "yolov3",
    "yolov3-spp",
    "yolov4",
    "yolov4-csp",
    "yolov4-csp-swish",
    "yolov4-custom",
    "yolov4-p5",
    "yolov4-tiny-3l",
    "yolov4-tiny-custom",
    "yolov4x-mish",
]
IMAGE_SIZE = 96


def assert_opencv_agrees(model, cfg_text):
    # Without thresh=0, OpenCV zeroes low scores. It also has a different BN epsilon.
    Path("reference.cfg").write_text(cfg_text.replace("[yolo]", "[yolo]\nthresh=0"))
    for module in model.network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 1e-6
    images = torch.rand(1, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(1))
    np.save("images.npy", images.numpy())
    environment = os.environ | {"PYTHONPATH": str(OPENCV4_DIRECTORY)}
    subprocess.run([sys.executable, "-c", OPENCV_SCRIPT], env=environment, check=True)
    expected = torch.from_numpy(np.load("outputs.npy"))
    (boxes,), (scores,) = DeployModel(model.network)(images)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = boxes[:, 2:] - boxes[:, :2]
    torch.testing.assert_close(centers, IMAGE_SIZE * expected[:, :2], atol=0.02, rtol=0)
    torch.testing.assert_close(sizes, IMAGE_SIZE * expected[:, 2:4], atol=0.01, rtol=2e-3)
    torch.testing.assert_close(scores, expected[:, 5:], atol=1e-7, rtol=2e-3)


@pytest.mark.parametrize(
    "name",
    [*SMALL_CFG_NAMES, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_CFG_NAMES)],
)
def test_released_cfg_with_random_weights_matches_opencv(reference_data, name):
    cfg_text = (reference_data / f"darknet/cfg/{name}.cfg").read_text()
    model = build_model_from_cfg(cfg_text)
    weights_path, _, _ = save_darknet_files(model, "a")
    try:
        assert_opencv_agrees(model, cfg_text)
    finally:
        weights_path.unlink()


@pytest.mark.slow
def test_reorg3d_cfg_that_opencv_cannot_read_builds_and_runs(reference_data, synthetic_dataset):
    all_names = {path.stem for path in (reference_data / "darknet/cfg").iterdir()}
    (name,) = all_names - {*SMALL_CFG_NAMES, *OTHER_CFG_NAMES}
    cfg_text = (reference_data / f"darknet/cfg/{name}.cfg").read_text()
    assert "[reorg3d]" in cfg_text
    boxes, scores = DeployModel(build_model_from_cfg(cfg_text).network)(torch.rand(1, 3, 128, 128))
    assert boxes.isfinite().all()
    assert scores.shape == (1, 1008, 80)
    with pytest.raises(UserError, match="multiples of 64"):  # the stride of its deepest layer
        load_config("net.cfg", ["data.size=416"])
    with pytest.raises(UserError, match="step by 32 pixels"):
        load_config("net.cfg", ["train.start_size=0.5"])
    split = load_dataset(synthetic_dataset).get_split("train")
    time_limited_config = load_config("net.cfg", ["train.minutes=1"])
    assert resolve_start_size(time_limited_config, split, on_cpu=True).train.start_size == 1


@pytest.mark.parametrize(
    "overrides", ["", "model.neck.attention=sam model.head.size_decoding=squared"]
)
def test_exported_model_matches_opencv(overrides):
    model = build_random_model(*overrides.split())
    _, cfg_path, _ = save_darknet_files(model, "a")
    assert_opencv_agrees(model, cfg_path.read_text())
