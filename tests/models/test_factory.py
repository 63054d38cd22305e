import configparser
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import (
    build_model_from_cfg,
    build_random_model,
    load_config_with_anchors,
    save_darknet_files,
)
from yolo4 import UserError
from yolo4.models import ConvNormAct
from yolo4.models.factory import build_seeded_model
from yolo4.serialization.load import load_torch_model

VARIANTS = [
    "model.width=0.5",
    "model.depth=2",
    "model.backbone.kind=cspdarknet model.width=0.25 model.depth=0.3",
    "model.backbone.kind=tiny model.width=0.25",
    "model.backbone.activation=mish",
    "model.backbone.activation=relu",
    "model.neck.activation=mish",
    "model.neck.kind=fpn",
    "model.neck.width=0.25",
    "model.neck.convs=3",
    "model.neck.context=none",
    "model.neck.attention=sam",
    "model.head.xy_scale=1.1",
    "model.head.size_decoding=squared",
]


def build_model(*overrides, recipe="small", class_count=80, device="cpu"):
    with torch.device(device):
        return build_seeded_model(load_config_with_anchors(*overrides, recipe=recipe), class_count)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def count_gflops(recipe, side):
    with FlopCounterMode(display=False) as counter:
        build_model(recipe=recipe, device="meta")(torch.empty(1, 3, side, side, device="meta"))
    return counter.get_total_flops() / 1e9


@pytest.mark.parametrize(
    ("recipe", "parameter_count", "side", "gflops"),
    [
        ("yolov4", 64_363_101, 608, 128.4),
        ("yolov4-paper", 64_363_101, 608, 128.4),
        ("yolov4-modern", 64_363_101, 608, 128.4),
        ("yolov4-tiny", 6_056_606, 416, 6.9),
    ],
)
def test_recipe_has_published_parameter_count_and_flops(recipe, parameter_count, side, gflops):
    assert count_parameters(build_model(recipe=recipe, device="meta")) == parameter_count
    assert count_gflops(recipe, side) == pytest.approx(gflops, abs=0.05)


def test_small_is_within_flop_limit():
    assert count_gflops("small", 640) <= 6.5


def test_cspdarknet_without_csp_has_parameter_count_of_darknet53():
    model = build_model("model.backbone.csp=off", recipe="yolov4", device="meta")
    assert count_parameters(model.backbone) == 40_584_928


@pytest.mark.parametrize("recipe", ["yolov4", "yolov4-tiny"])
def test_recipe_has_convolutions_of_official_cfg(reference_data, recipe):
    expected = []
    cfg_text = (reference_data / f"darknet/cfg/{recipe}.cfg").read_text()
    for section in re.split(r"\n(?=\[)", cfg_text):
        if section.startswith("[convolutional]"):
            parser = configparser.ConfigParser()
            parser.read_string(section)
            layer = parser["convolutional"]
            geometry = map(layer.getint, ("filters", "size", "stride"))
            expected.append((*geometry, layer["activation"]))
    modules = list(build_model(recipe=recipe, device="meta").modules())
    activation_names = {nn.Mish: "mish", nn.LeakyReLU: "leaky"}
    activations = {
        block.conv: activation_names[type(block.activation)]
        for block in modules
        if isinstance(block, ConvNormAct)
    }
    actual = [
        (conv.out_channels, conv.kernel_size[0], conv.stride[0], activations.get(conv, "linear"))
        for conv in modules
        if isinstance(conv, nn.Conv2d)
    ]
    assert sorted(actual) == sorted(expected)


def test_cspresnext_with_pan_matches_official_cfg(reference_data):
    cfg_text = (reference_data / "darknet/cfg/csresnext50-panet-spp.cfg").read_text()
    reference = build_model_from_cfg(cfg_text)
    weights_path, cfg_path, _ = save_darknet_files(reference, "model")
    cfg_path.unlink()
    config = load_config_with_anchors(
        "model.backbone.kind=cspresnext",
        "model.backbone.activation=leaky",
        "model.neck.width=0.25",
        recipe="yolov4",
    )
    bundle, images = load_torch_model(weights_path, training=config), torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(bundle.network(images), reference.network(images))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_changes_boxes_has_gradients_and_fuses(variant):
    images = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))

    def predict_boxes(model):
        return model.head.build_grid((96, 64), images.device).decode_boxes(model(images))

    model = build_model(*variant.split(), class_count=2)
    assert not torch.equal(predict_boxes(model), predict_boxes(build_model(class_count=2)))
    sum(logits.square().mean() for logits in model(images) if logits is not None).backward()
    for parameter in model.parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any()

    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_var.uniform_(0.1, 0.5)
    fused_model = model.fuse()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused_model.modules())
    torch.testing.assert_close(fused_model(images), model.eval()(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "variant",
    [
        "model.neck.kind=bifpn model.neck.context=rfb model.backbone.miwrc=on model.depth=3",
        "model.neck.kind=sfam model.neck.attention=se model.neck.activation=relu",
        "model.neck.kind=skip model.backbone.kind=cspresnext model.width=0.25",
    ],
)
def test_blocks_composed_of_darknet_layers_round_trip(variant):
    bundle, images = build_random_model(*variant.split()), torch.rand(1, 3, 64, 64)
    weights_path, _, _ = save_darknet_files(bundle, "model")
    loaded_bundle = load_torch_model(weights_path)
    torch.testing.assert_close(loaded_bundle.network(images), bundle.network(images))


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("model.neck.context=aspp", "ASPP block at neck.top.1"),
        ("model.neck.context=grid_spp", "GridSPP block at neck.top.1"),
        ("model.neck.attention=cbam", "CBAM block at head.levels"),
        ("model.neck.kind=asff", "ASFFBlock block at neck.fusions"),
        ("model.neck.activation=prelu", "prelu activation"),
        ("model.neck.activation=relu6", "relu6 activation"),
        ("model.head.uncertainty=kl", "model.head.uncertainty"),
    ],
)
def test_darknet_export_error_names_unsupported_block(variant, message):
    with pytest.raises(UserError, match=message):
        save_darknet_files(build_random_model(variant), "model")
