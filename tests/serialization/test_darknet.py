import pickle
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import yolo4
from tests.helpers import (
    build_model_from_cfg,
    build_random_model,
    save_darknet_files,
    write_text,
)
from yolo4.config.loading import load_config
from yolo4.models.detection_model import DeployModel
from yolo4.serialization.darknet_trace import trace_layers
from yolo4.serialization.load import load_torch_model

NET = "[net]\nwidth=64\nheight=64\nchannels=3\n"
STEM = "[convolutional]\nbatch_normalize=1\nfilters=4\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
HEAD = (
    "[convolutional]\nfilters=7\nactivation=linear\n"
    "[yolo]\nmask=0\nanchors=10,14\nclasses=2\nnum=1\n"
)


def get_released_paths(reference_data, name):
    return (
        reference_data / f"darknet/weights/{name}.weights",
        reference_data / f"darknet/cfg/{name}.cfg",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_ap"), [("yolov4-tiny", 0.2452), ("yolo-fastest-1.1", 0.1415)]
)
def test_released_weights_reach_the_ap_of_opencv(reference_data, name, expected_ap):
    weights_path, cfg = get_released_paths(reference_data, name)
    names = reference_data / "darknet/coco.names"
    metrics = yolo4.evaluate(weights_path, reference_data / "data/coco", cfg=cfg, names=names)
    assert metrics["AP"] == pytest.approx(expected_ap, abs=0.002)
    assert metrics["per_class"]["motorcycle"]["AP50"] > 0.1  # Darknet's "motorbike"


@pytest.mark.parametrize("with_cfg", [True, False])
def test_dog_image_gives_the_boxes_of_opencv(reference_data, with_cfg):
    weights_path, cfg = get_released_paths(reference_data, "yolov4-tiny")
    detector = yolo4.load(weights_path, cfg=cfg if with_cfg else None, overrides=["nms.iou=0.45"])
    (detections,) = detector.predict(reference_data / "darknet/photos/dog.jpg")
    assert detections.names == ["dog", "truck", "bicycle", "car"]
    np.testing.assert_allclose(detections.scores, [0.870, 0.815, 0.606, 0.389], atol=0.005)
    expected_boxes = [
        (137, 205, 319, 542),
        (464, 80, 704, 171),
        (72, 100, 577, 479),
        (473, 82, 698, 174),
    ]
    np.testing.assert_allclose(detections.boxes, expected_boxes, atol=1.5)
    assert detector.category_ids["dog"] == 18


@pytest.mark.parametrize(
    ("name", "with_cfg"),
    [("yolov4-tiny", True), ("yolov4-tiny", False), ("yolo-fastest-1.1", True)],
)
def test_import_then_export_preserves_every_byte(reference_data, name, with_cfg):
    weights_path, cfg = get_released_paths(reference_data, name)
    exported_path = yolo4.export(weights_path, "darknet", "copy", cfg=cfg if with_cfg else None)
    assert exported_path.read_bytes()[20:] == weights_path.read_bytes()[20:]


@pytest.mark.slow
def test_complete_and_partial_yolov4_weights_load_into_the_recipe(reference_data):
    model = build_model_from_cfg((reference_data / "darknet/cfg/yolov4.cfg").read_text())
    weights_path, cfg, _ = save_darknet_files(model, "full")
    cfg.unlink()
    assert weights_path.stat().st_size == 257_717_640
    loaded = load_torch_model(weights_path, training=load_config("yolov4"))
    images = torch.rand(1, 3, 64, 64)
    assert not loaded.config.model.layers
    torch.testing.assert_close(loaded.network(images), model.network(images))

    partial_path = Path("yolov4.conv.137")
    partial_path.write_bytes(weights_path.read_bytes()[:170_038_676])
    for cfg in (None, "net.cfg"):
        network = load_torch_model(partial_path, cfg, training=load_config("yolov4")).network
        convs = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d)]
        assert sum(not conv.weight.is_meta for conv in convs) == 92


def test_old_16_byte_header_is_supported():
    model = build_model_from_cfg(NET + STEM + HEAD)
    weights_path, _, _ = save_darknet_files(model, "a")
    weights_path.write_bytes(struct.pack("<4i", 0, 1, 0, 7) + weights_path.read_bytes()[20:])
    loaded = load_torch_model(weights_path).network.state_dict()
    for name, tensor in model.network.state_dict().items():
        assert not tensor.is_floating_point() or torch.equal(loaded[name], tensor)


class MaliciousPickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-4], r"too short: it ends in layer 1 \[convolutional\]"),
        (lambda data: data[:-1], r"layer 1 \[convolutional\]"),
        (lambda data: data[:100], r"too short: it ends in layer 0 \[convolutional\]"),
        (lambda data: data[: 20 + 4 * (16 + 108)], "too short: it ends in layer 1"),
        (lambda data: data + b"\0", r"too long: 1 byte.s. are left after layer 1"),
        (lambda data: data[:20] + b"\xff" * 4 + data[24:], "non-finite values .* in layer 0"),
        (lambda data: b"", "too few"),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", "not Darknet weights"),
    ],
)
def test_mismatched_weights_error_names_the_layer(corrupt, message):
    weights_path, _, _ = save_darknet_files(build_model_from_cfg(NET + STEM + HEAD), "a")
    weights_path.write_bytes(corrupt(weights_path.read_bytes()))
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.load(weights_path)


@pytest.mark.parametrize("suffix", [".weights", ".safetensors", ".onnx", ".pt", ".pt2", ".conv.1"])
@pytest.mark.parametrize("dump", [pickle.dump, torch.save])
def test_pickle_is_rejected_and_never_executed(suffix, dump):
    write_text(Path("a.cfg"), NET + STEM + HEAD)
    with Path(f"a{suffix}").open("wb") as file:
        dump(MaliciousPickle(), file)
    for load in (yolo4.load, partial(load_torch_model, training=load_config("small"))):
        with pytest.raises(yolo4.UserError, match=f"^a{suffix}"):
            load(f"a{suffix}")
    assert not Path("ran").exists()


def test_unknown_weights_need_their_cfg_and_one_name_for_each_class():
    weights_path, cfg, names = save_darknet_files(build_model_from_cfg(NET + STEM + HEAD), "a")
    write_text(names, "one\n")
    with pytest.raises(yolo4.UserError, match=r"1 names, and a\.weights has 2 classes"):
        yolo4.load(weights_path)
    cfg.unlink()
    with pytest.raises(yolo4.UserError, match="Give --cfg"):
        yolo4.load(weights_path)


@pytest.mark.parametrize(
    ("layer_text", "message"),
    [
        ("[lstm]\n", r"line 12: layer 1 \[lstm\]: not supported"),
        (STEM + "share_index=0\n", "layer 1.*share_index is not supported"),
        (STEM.replace("leaky", "mish # best"), "no comments after a value"),
        (STEM.replace("pad=1", "pad=0"), "exactly its stride"),
        (STEM + "groups=3\n", "3 groups do not divide"),
        (STEM * 7, "layer 7.*must divide 128"),
        ("[route]\nlayers=5\n", "earlier layers"),
        (STEM + "[route]\nlayers=-1,-2\n", "differ in size"),
        (HEAD + STEM, r"layer 3.*reads the output of a \[yolo\]"),
        (HEAD.replace("=2", "=3") + "[route]\nlayers=0\n", "3 classes need filters=8"),
        ("words\n", "line 12: expected a"),
        ("[dropout]\n" * 2000, "limit of 2000 layers"),
    ],
)
def test_invalid_cfg_error_names_the_location(layer_text, message):
    with pytest.raises(yolo4.UserError, match=f"^net.cfg.*{message}"):
        build_model_from_cfg(NET + STEM + layer_text + HEAD)


def test_cfg_syntax_follows_darknet():
    cfg_text = "\ufeff; note\r\n" + (NET + STEM + "filters=99\n" + HEAD).replace("\n", " \r\n")
    cfg_text = cfg_text.replace("filters=4", "\tfilters = 4 # few").replace(
        "[convolutional]", "[conv]"
    )
    expected = trace_layers(build_model_from_cfg(NET + STEM + HEAD).network)
    assert trace_layers(build_model_from_cfg(cfg_text).network) == expected


def build_layer(cfg_text):
    return build_model_from_cfg(NET + STEM + cfg_text + HEAD).network.backbone.layers["1"]


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (2, 2), (3, 2), (4, 1), (5, 1), (4, 2)])
def test_max_pooling_pads_as_darknet_does(size, stride):
    x = torch.randn(1, 4, 8, 8)
    leading, trailing = (size - 1) // 2, size // 2
    padded = torch.nn.functional.pad(x, (leading, trailing, leading, trailing), value=-np.inf)
    expected = padded.unfold(2, size, stride).unfold(3, size, stride).amax((-1, -2))
    assert torch.equal(build_layer(f"[maxpool]\nsize={size}\nstride={stride}\n")(x), expected)


def test_reorg_orders_channels_by_row_column_then_channel():
    x = torch.randn(1, 4, 6, 6)
    y = build_layer("[reorg3d]\nstride=2\n")(x)
    for index, (row, column, channel) in enumerate(np.ndindex(2, 2, 4)):
        assert torch.equal(y[:, index], x[:, channel, row::2, column::2])


@pytest.mark.parametrize(
    ("normalization", "expected_weights"),
    [("relu", [3 / 3.0011, 0.001 / 3.0011]), ("softmax", [0.98192, 0.017984])],
)
def test_weighted_shortcut_normalizes_as_darknet_does(normalization, expected_weights):
    shortcut = build_layer(
        f"[shortcut]\nfrom=-1\nweights_type=per_feature\nweights_normalization={normalization}\n"
    )
    a, b = torch.randn(2, 1, 4, 2, 2)
    shortcut.weights.data = torch.tensor([[3.0], [-1.0]])
    expected = expected_weights[0] * a + expected_weights[1] * b
    torch.testing.assert_close(shortcut(a, b), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        "data.size=96x64",
        "model.neck.attention=sam model.head.size_decoding=squared data.resize=stretch",
        "model.neck.kind=fpn model.neck.context=none model.backbone.activation=mish",
    ],
)
def test_exported_model_loads_back_with_the_same_outputs(overrides):
    model = build_random_model(*overrides.split(), classes=("猫", "big dog"))
    weights_path, _, _ = save_darknet_files(model, "a")
    loaded = load_torch_model(weights_path)
    assert loaded.classes == model.classes
    assert loaded.config.data.input_size == model.config.data.input_size
    assert loaded.config.data.resize == model.config.data.resize
    images = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(loaded.network(images), model.network(images))
    torch.testing.assert_close(
        DeployModel(loaded.network)(images), DeployModel(model.network)(images)
    )
