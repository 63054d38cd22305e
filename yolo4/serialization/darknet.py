"""Reads and writes Darknet's .weights files, with their .cfg and .names files."""

import hashlib
import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yolo4.config.darknet_cfg import format_cfg
from yolo4.config.darknet_layers import split_layer_spec
from yolo4.config.loading import load_cfg, load_config, override_config
from yolo4.config.schema import Config
from yolo4.data.classes import COCO_CLASSES, get_default_category_ids, make_placeholder_names
from yolo4.errors import UserError
from yolo4.models.detection_model import DetectionModel
from yolo4.models.factory import build_model
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.darknet_metadata import format_trained_images, read_trained_images
from yolo4.serialization.darknet_trace import trace_layers
from yolo4.serialization.names_file import load_class_names, write_names_file

# By SHA-1, since another file of the same size may have other anchors.
RELEASED_RECIPES = {
    "0143deb6c46fcc7f74dd35bf3c14edc3784e99ee": "yolov4",
    "451caaab22fb9831aa1a5ee9b5ba74a35ffa5dcb": "yolov4-tiny",
}
HEADER = struct.pack("<3iQ", 0, 2, 5, 0)  # the version, and the number of images trained on
OLD_HEADER_SIZE = 16  # before version 0.2, the image count has 32 bits
VALUE_DTYPE = np.dtype("<f4")


def parse_partial_layer_count(path: Path) -> int | None:
    """Return N for a `.conv.N` file, which has only the first N layers, and otherwise None."""
    match = re.search(r"\.conv\.(\d+)(\.weights)?$", path.name)
    return int(match[1]) if match else None


def load_darknet(
    path: Path,
    cfg_path: Path | None,
    names_path: Path | None,
    fallback_config: Config | None = None,
) -> ModelBundle:
    """Return the model in a .weights file. Layers that a partial file lacks are meta tensors.

    Args:
        cfg_path: By default, the .cfg file beside `path`. Released weights need none.
        names_path: By default, the .names file beside `path`.
        fallback_config: The architecture of unknown weights without a .cfg file.

    Raises:
        UserError: If the architecture is unknown, or the files do not match each other.
    """
    content = path.read_bytes()
    body = _strip_header(path, content)
    cfg_path = cfg_path or _find_sibling_file(path, ".cfg")
    if cfg_path:
        config, class_count = load_cfg(cfg_path)
    elif recipe := RELEASED_RECIPES.get(hashlib.sha1(content).hexdigest()):
        config = load_config(recipe)
        class_count = len(COCO_CLASSES)
    elif fallback_config:
        config = fallback_config
        class_count = _infer_class_count(config, len(body) // VALUE_DTYPE.itemsize)
    else:
        raise UserError(f"{path}: Darknet weights do not store their architecture. Give --cfg.")
    network = _build_meta_model(config, class_count)
    architecture_name = str(cfg_path or "the config's network")
    state = _read_state_dict(network, body, path, bool(config.model.layers), architecture_name)
    network.load_state_dict(state, strict=False, assign=True)
    names_path = names_path or _find_sibling_file(path, ".names")
    if parse_partial_layer_count(path) and not names_path:
        classes = make_placeholder_names(class_count)
    else:
        classes = load_class_names(path, names_path, class_count)
    category_ids = get_default_category_ids(classes)
    trained_images = read_trained_images(cfg_path) if cfg_path else b""
    return ModelBundle(network.eval(), config, classes, list(category_ids), trained_images)


def save_darknet(model: ModelBundle, weights_path: Path, cfg_path: Path, names_path: Path) -> None:
    """Write `model` as Darknet's three files.

    Raises:
        UserError: If a block or an activation has no Darknet equivalent.
    """
    layers = trace_layers(model.network)
    for layer in layers:
        _, options = split_layer_spec(layer.text)
        if options.get("activation") == "relu6":
            raise UserError(
                "The relu6 activation cannot be exported to Darknet: its CPU code computes zeros "
                "for relu6, and OpenCV rejects it. Use --format onnx, or train with relu or leaky."
            )
    cfg_text = format_cfg([layer.text for layer in layers], model.config)
    cfg_path.write_text(cfg_text + format_trained_images(model.trained_images), newline="\n")
    write_names_file(names_path, model.classes)
    state = model.network.state_dict()
    with weights_path.open("wb") as file:
        file.write(HEADER)
        for layer in layers:
            for name in layer.tensors:
                file.write(state[name].numpy().astype(VALUE_DTYPE).tobytes())


def _find_sibling_file(path: Path, suffix: str) -> Path | None:
    sibling_path = path.with_suffix(suffix)
    return sibling_path if sibling_path.is_file() else None


def _strip_header(path: Path, content: bytes) -> memoryview:
    if len(content) < len(HEADER):
        raise UserError(f"{path}: {len(content)} bytes are too few for Darknet's header.")
    major, minor, revision = struct.unpack_from("<3I", content)
    if max(major, minor, revision) >= 1000:
        raise UserError(f"{path}: not Darknet weights: the file does not start with their header.")
    header_size = len(HEADER) if 10 * major + minor >= 2 else OLD_HEADER_SIZE
    return memoryview(content)[header_size:]


def _build_meta_model(config: Config, class_count: int) -> DetectionModel:
    if config.model.head.anchors == "auto":  # placeholders: the weights do not depend on them
        anchors = [[[1, 1]] * 3] * config.model.level_count
        config = override_config(config, {"model.head.anchors": anchors})
    with torch.device("meta"):
        return build_model(config.model, class_count)


def _infer_class_count(config: Config, value_count: int) -> int:
    """Return the class count at which the model has `value_count` values, or else COCO's."""

    def count_values(class_count: int) -> int:
        tensors = _build_meta_model(config, class_count).state_dict().values()
        return sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())

    single_class_values = count_values(1)
    values_per_class = count_values(2) - single_class_values
    extra_class_count, remainder = divmod(value_count - single_class_values, values_per_class)
    if extra_class_count < 0 or remainder:
        return len(COCO_CLASSES)
    return 1 + extra_class_count


def _read_state_dict(
    network: DetectionModel, body: memoryview, path: Path, has_cfg: bool, architecture_name: str
) -> dict[str, Tensor]:
    """Split `body` into the tensors of `network`.

    With `has_cfg`, the traced layers have the indices of the .cfg file, so a partial file has
    exactly its first N. Otherwise a partial file may end after any layer.
    """
    meta_state = network.state_dict()
    layers = trace_layers(network)
    partial_layer_count = parse_partial_layer_count(path)
    if has_cfg:
        layers = layers[:partial_layer_count]
    may_end_early = bool(partial_layer_count) and not has_cfg
    arrays: dict[str, np.ndarray] = {}
    locations: dict[str, str] = {}
    location = "the header"
    offset = 0
    for index, layer in enumerate(layers):
        if not layer.tensors:
            continue
        if may_end_early and offset == len(body) > 0:
            break
        kind, _ = split_layer_spec(layer.text)
        location = f"layer {index} [{kind}] of {architecture_name}"
        if not has_cfg:
            module_name, _, _ = layer.tensors[-1].rpartition(".")
            location += f" ({module_name})"
        for name in layer.tensors:
            end = offset + VALUE_DTYPE.itemsize * meta_state[name].numel()
            if end > len(body):
                raise UserError(
                    f"{path}: too short: it ends in {location}. "
                    "It is truncated, or for another network."
                )
            arrays[name] = np.frombuffer(body[offset:end], VALUE_DTYPE).copy()
            locations[name] = location
            offset = end
    if offset < len(body):
        raise UserError(
            f"{path}: too long: {len(body) - offset:,} byte(s) are left after {location}. "
            "It is for another network, or another number of classes."
        )
    for name, array in arrays.items():
        if not np.isfinite(array).all() or (name.endswith("running_var") and array.min() < 0):
            raise UserError(
                f"{path}: non-finite values or negative variances in {locations[name]}. "
                "Is it for another network?"
            )
    return {
        name: torch.from_numpy(array).view(meta_state[name].shape) for name, array in arrays.items()
    }
