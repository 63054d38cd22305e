import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yolo4
from yolo4.config.loading import load_cfg, load_config, override_config
from yolo4.config.schema import AugmentConfig
from yolo4.data.batches import build_batch_dataset
from yolo4.data.load import load_dataset
from yolo4.models.factory import build_model
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.darknet import save_darknet
from yolo4.structures.targets import Targets

ANCHORS = [
    [[8, 8], [12, 20], [20, 12]],
    [[24, 24], [24, 40], [40, 24]],
    [[48, 48], [64, 40], [90, 90]],
]
FAST_OVERRIDES = [
    "device=cpu",
    "data.size=64",
    "model.width=0.25",
    "train.batch=4",
    "train.epochs=2",
]
STUDY_YAML = """
set: {device: cpu, data.size: 64, model.width: 0.25, train.batch: 4, train.epochs: 6}
seeds: 2
factors:
  idle: {augment.mixup_beta: 2}
  =still <b>&_$x$: {augment.enabled: off}
  strict: {nms.iou: 0.1}
  wild: {train.lr: 1e30}
"""


def load_config_with_anchors(*overrides, recipe="small"):
    config = load_config(recipe, overrides)
    if config.model.head.anchors == "auto":
        return override_config(config, {"model.head.anchors": ANCHORS[: config.model.level_count]})
    return config


def build_batches(config, data, *arguments):
    return build_batch_dataset(config, load_dataset(data).get_split("train"), *arguments)


def make_augment_config(**settings):
    """Return an AugmentConfig in which only `settings` are enabled."""
    return AugmentConfig(**dict(AugmentConfig().disable_all()) | settings)


def make_random_boxes(generator, *shape, side=128.0):
    centers = torch.rand(*shape, 2, generator=generator) * side
    half_sizes = (torch.rand(*shape, 2, generator=generator) * 0.25 + 0.01) * side
    return torch.cat([centers - half_sizes, centers + half_sizes], -1).clamp(0, side)


def make_targets(boxes, labels=None, weights=None, crowds=None):
    boxes = torch.as_tensor(boxes, dtype=torch.float32)
    return Targets(
        boxes,
        torch.zeros(boxes.shape[:2], dtype=torch.long) if labels is None else labels,
        torch.ones(boxes.shape[:2]) if weights is None else weights,
        torch.zeros(len(boxes), 0, 4) if crowds is None else crowds,
    )


def write_image(path, width=64, height=48):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def write_video(path, frame_count, codec="mp4v"):
    """Write a video in which every pixel of a frame has the value 4 × the frame's index."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 25, (64, 48))
    for index in range(frame_count):
        writer.write(np.full((48, 64, 3), 4 * index, np.uint8))
    writer.release()
    return path


def write_corrupt_video(path, frame_count, corrupt_indices):
    """Write a Motion JPEG .avi, and zero the packets at `corrupt_indices`."""
    content = bytearray(write_video(path, frame_count, "MJPG").read_bytes())
    spans = [match.span() for match in re.finditer(rb"\xff\xd8.*?\xff\xd9", content, re.DOTALL)]
    for start, stop in (spans[index] for index in corrupt_indices):
        content[start:stop] = bytes(stop - start)
    path.write_bytes(content)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def evaluate_with_pycocotools(labels, detections):
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(str(labels))
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def build_cli_command(*arguments):
    return [sys.executable, "-m", "yolo4", *map(str, arguments)]


def run_command(*arguments):
    return subprocess.run(
        build_cli_command(*arguments), capture_output=True, text=True, check=False
    )


def run_with_file_size_limit(byte_count, *arguments):
    """Run a command whose writes fail past `byte_count` in any file, as on a full disk."""
    resource = pytest.importorskip("resource")
    return subprocess.run(
        build_cli_command(*arguments),
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, byte_count)),
    )


def randomize_batch_norm(model, side=96):
    """Randomize batch norm and fit its statistics to noise, so every layer affects the output."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.3, 0.7, generator=generator)
            module.bias.data.uniform_(0, 0.5, generator=generator)
    with torch.no_grad():
        model.train()(torch.rand(2, 3, side, side, generator=generator))
    return model.eval()


def build_random_model(*overrides, recipe="small", classes=("cat", "dog")):
    config = load_config_with_anchors(*overrides, recipe=recipe)
    torch.manual_seed(0)
    model = randomize_batch_norm(build_model(config.model, len(classes)))
    return ModelBundle(model, config, list(classes), list(range(len(classes))))


def format_ap_changes(ablation):
    """Return the results that must not depend on a study's executor or on its interruptions."""
    return repr(
        [
            (effect.name, effect.verdict, effect.changes["AP"], effect.changes["AP50"])
            for effect in ablation.effects
        ]
    )


def wait_until(condition, timeout_seconds=120):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_network_namespace_prefix():
    """Return the prefix that runs a command in a new network namespace, without any route."""
    prefix = ["unshare", "--net", "--map-root-user"]
    has_tools = shutil.which("unshare") and shutil.which("ip")
    if not has_tools or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip")
    return prefix


def save_darknet_files(model, stem):
    paths = [Path(f"{stem}{suffix}") for suffix in (".weights", ".cfg", ".names")]
    save_darknet(model, *paths)
    return paths


def build_model_from_cfg(text, name="net.cfg"):
    config, class_count = load_cfg(write_text(Path(name), text))
    torch.manual_seed(0)
    model = randomize_batch_norm(build_model(config.model, class_count), 3 * config.model.stride)
    return ModelBundle(
        model, config, [f"c{index}" for index in range(class_count)], list(range(class_count))
    )


def train_small_model(data, out, *overrides):
    return yolo4.train("small", data, out=out, overrides=[*FAST_OVERRIDES, *overrides])
