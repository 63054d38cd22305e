import shutil
from pathlib import Path

import pytest
import torch

import yolo4
from tests.helpers import build_random_model, save_darknet_files, write_text
from yolo4.config.loading import load_config
from yolo4.models.backbones.base import BackboneSpec
from yolo4.models.backbones.timm_backbone import TimmBackbone
from yolo4.serialization.load import load_torch_model
from yolo4.serialization.safetensors_io import save_weights
from yolo4.training.cmbn import convert_to_cmbn, list_cmbn_accumulators
from yolo4.training.finetune import freeze_layers

# One step on all 20 images.
OVERRIDES = [
    "device=cpu",
    "data.size=64",
    "train.epochs=1",
    "train.batch=20",
    "train.precision=fp32",
]
ZERO_LR = "train.lr=1e-12"
BACKBONE_SPEC = BackboneSpec(1, 1, "silu", use_csp=True, use_miwrc=False)
SOURCE_CLASSES = ("Triangle", "cat", "dog", "disc")


@pytest.fixture
def source():
    overrides = ["model.width=0.5", "model.neck.attention=sam"]
    model = build_random_model(*overrides, classes=SOURCE_CLASSES)
    save_weights(model, Path("source.safetensors"))
    return model


def finetune_model(data, *overrides, weights="source.safetensors", recipe="small", **arguments):
    overrides = [*OVERRIDES, *overrides]
    run = yolo4.train(recipe, data, weights=weights, overrides=overrides, **arguments)
    return load_torch_model(run.folder / "last.safetensors")


def find_changed_tensors(initial_model, final_model):
    final_state = final_model.network.state_dict()
    return {
        name
        for name, tensor in initial_model.network.state_dict().items()
        if tensor.is_floating_point()
        and tensor.shape == final_state[name].shape
        and not tensor.equal(final_state[name])
    }


@pytest.mark.parametrize("is_darknet", [False, True])
def test_layers_and_channels_of_matching_classes_are_copied(
    synthetic_dataset, source, is_darknet, capsys
):
    weights = save_darknet_files(source, "source")[0] if is_darknet else "source.safetensors"
    model = finetune_model(synthetic_dataset, ZERO_LR, weights=weights)
    stdout = capsys.readouterr().out
    assert "Classes carried over: disc, triangle." in stdout and "New classes: square." in stdout
    assert "New layers" not in stdout
    assert model.config.model.head.anchors == source.config.model.head.anchors
    levels = zip(source.network.head.levels, model.network.head.levels, strict=True)
    for source_level, level in levels:
        expected = source_level.predict.weight.view(3, 9, -1)[:, [0, 1, 2, 3, 4, 8, 5]]
        actual = level.predict.weight.view(3, 8, -1)[:, [0, 1, 2, 3, 4, 5, 7]]
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(next(model.network.parameters()), next(source.network.parameters()))


@pytest.mark.parametrize(("overrides", "multiplier"), [([], 1), (["train.adamw_lr=2"], 2)])
def test_finetuning_defaults_adamw_lr_multiplier_to_one(
    synthetic_dataset, source, overrides, multiplier
):
    finetune_model(synthetic_dataset, *overrides, out="run")
    assert load_config("run/config.yaml").train.adamw_lr == multiplier


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], ((96, 64), "stretch")), (["data.size=64"], ((64, 64), "stretch"))],
)
def test_size_and_resize_default_to_those_of_the_weights(synthetic_dataset, overrides, expected):
    model = build_random_model("data.size=96x64", "data.resize=stretch", "model.width=0.25")
    save_weights(model, Path("model.safetensors"))
    overrides = ["device=cpu", "train.epochs=1", *overrides]
    run = yolo4.train("demo", synthetic_dataset, weights="model.safetensors", overrides=overrides)
    data_config = yolo4.load(run).config.data
    assert (data_config.input_size, data_config.resize) == expected


def test_explicit_values_override_those_of_the_weights(synthetic_dataset, source, capsys):
    recipe = write_text(Path("custom.yaml"), "extends: small\nmodel: {neck: {context: none}}")
    model = finetune_model(synthetic_dataset, "model.head.anchors=auto", recipe=recipe)
    config = model.config.model
    assert (config.width, config.neck.attention, config.neck.context) == (0.5, "sam", "none")
    assert config.head.anchors != source.config.model.head.anchors
    assert "New layers: neck.top.0" in capsys.readouterr().out
    with pytest.raises(yolo4.UserError, match="does not match this model"):
        finetune_model(synthetic_dataset, "model.width=2")


def test_darknet_weights_without_a_cfg_load_into_the_configured_model(synthetic_dataset, capsys):
    source = build_random_model("model.width=0.25", recipe="yolov4-tiny", classes=SOURCE_CLASSES)
    weights, cfg, _ = save_darknet_files(source, "source")
    cfg.unlink()
    model = finetune_model(
        synthetic_dataset, ZERO_LR, "model.width=0.25", weights=weights, recipe="yolov4-tiny"
    )
    assert "Loaded 21 of 21 layers" in capsys.readouterr().out
    torch.testing.assert_close(
        model.network.neck.top[0].conv.weight, source.network.neck.top[0].conv.weight
    )


@pytest.mark.slow
def test_partial_darknet_file_loads_only_its_layers(reference_data, synthetic_dataset, capsys):
    content = (reference_data / "darknet/weights/yolov4-tiny.weights").read_bytes()
    Path("yolov4-tiny.conv.29").write_bytes(content[:19_789_716])
    for cfg in (None, reference_data / "darknet/cfg/yolov4-tiny-custom.cfg"):
        finetune_model(
            synthetic_dataset, weights="yolov4-tiny.conv.29", recipe="yolov4-tiny", cfg=cfg
        )
        stdout = capsys.readouterr().out
        assert "Loaded 17 of 21 layers" in stdout and "Keeping the first 6 convolution" in stdout
    with pytest.raises(yolo4.UserError, match="only a network's first layers"):
        yolo4.load("yolov4-tiny.conv.29")
    Path("truncated.conv.29").write_bytes(content[:19_000_000])
    with pytest.raises(yolo4.UserError, match="too short"):
        finetune_model(synthetic_dataset, weights="truncated.conv.29", recipe="yolov4-tiny")


def test_frozen_layers_keep_their_weights_and_statistics(synthetic_dataset, source):
    def find_trained_tensors(setting):
        model = finetune_model(synthetic_dataset, "train.batch=10", f"train.freeze={setting}")
        return find_changed_tensors(source, model)

    all_names = find_trained_tensors("off")
    for setting, frozen_prefixes in (
        ("backbone", "backbone."),
        (2, ("backbone.stem.", "backbone.stages.0.down.")),
        ("auto", "backbone.stem."),
    ):
        expected = {name for name in all_names if not name.startswith(frozen_prefixes)}
        assert find_trained_tensors(setting) == expected != all_names


def test_backbone_lr_multiplier_scales_only_the_backbone_update(synthetic_dataset, source):
    def measure_update_norms(multiplier):
        model = finetune_model(synthetic_dataset, f"train.backbone_lr={multiplier}").network
        return [
            (model.get_parameter(name) - source.network.get_parameter(name)).norm().item()
            for name in ("backbone.stages.0.down.conv.weight", "neck.bottom_up.0.down.conv.weight")
        ]

    backbone_norm, neck_norm = measure_update_norms(1)
    assert measure_update_norms(0.25) == pytest.approx([backbone_norm / 4, neck_norm], rel=0.02)


def test_stored_config_reproduces_a_finetuning_run_from_another_directory(
    synthetic_dataset, source, tmp_path, monkeypatch
):
    expected_model = finetune_model(synthetic_dataset, "train.batch=10", out="run")
    config_path = shutil.copy("run/config.yaml", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert not find_changed_tensors(expected_model, load_torch_model(yolo4.train(config_path)))


@pytest.mark.slow
def test_darknet_cfg_with_dropout_trains_reproducibly(reference_data, synthetic_dataset):
    cfg = reference_data / "darknet/cfg/yolo-fastest-1.1.cfg"
    overrides = [*OVERRIDES, "train.batch=8", "train.accumulate=1"]
    run = yolo4.train(cfg, synthetic_dataset, overrides=overrides)
    repeated_run = yolo4.train(run.folder / "config.yaml")
    assert not find_changed_tensors(load_torch_model(run), load_torch_model(repeated_run))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.freeze=backbone", "needs trained weights"),
        ("model.backbone.pretrained=true", "need model.backbone.kind=timm"),
        ("model.backbone.kind=timm model.backbone.name=hf-hub:a/b", "a name such as"),
    ],
)
def test_options_without_an_effect_are_rejected(overrides, message):
    with pytest.raises(yolo4.UserError, match=message):
        load_config("small", overrides.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "mobilenetv4_conv_small",
        "test_vit",
        "swin_tiny_patch4_window7_224",
        "inception_v3",
    ],
)
def test_timm_backbone_returns_feature_maps_at_three_strides(name):
    backbone = TimmBackbone(BACKBONE_SPEC, name, pretrained=False)
    feature_maps = backbone(torch.rand(2, 3, 96, 128))
    assert [x.shape[1:] for x in feature_maps] == [
        (channel_count, 96 // stride, 128 // stride)
        for channel_count, stride in zip(backbone.out_channels, (8, 16, 32), strict=True)
    ]
    sum(x.sum() for x in feature_maps).backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.slow
def test_timm_backbone_applies_its_input_normalization(synthetic_dataset):
    overrides = ["model.backbone.kind=timm", "model.backbone.name=resnet10t"]
    backbone = finetune_model(synthetic_dataset, *overrides, weights=None).network.backbone
    images = torch.rand(1, 3, 64, 64)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    feature_maps = backbone.model((images - mean) / std)[2:]
    expected = [adapter(x) for adapter, x in zip(backbone.adapters, feature_maps, strict=True)]
    torch.testing.assert_close(backbone(images), expected)
    with pytest.raises(yolo4.UserError, match="Did you mean resnet18"):
        TimmBackbone(BACKBONE_SPEC, "resnett18", pretrained=False)


def test_cfg_model_loads_the_weights_of_a_recipe_model(synthetic_dataset, source, capsys):
    _, cfg, _ = save_darknet_files(source, "source")
    assert finetune_model(synthetic_dataset, recipe=cfg).config.model.layers
    assert "New layers" not in capsys.readouterr().out


def test_overrides_are_validated_against_the_model_of_the_weights(synthetic_dataset):
    weights = Path("kl.safetensors")
    overrides = ["model.head.uncertainty=kl", "nms.score=0.9", "model.width=0.25"]
    save_weights(build_random_model(*overrides), weights)
    assert yolo4.load(weights, overrides=["nms.voting=on"]).config.nms.voting
    assert finetune_model(synthetic_dataset, "nms.voting=on", weights=weights).config.nms.voting


def test_unnamed_classes_are_matched_in_order(synthetic_dataset, capsys):
    source = build_random_model("model.width=0.25", classes="abc")
    weights, _, names = save_darknet_files(source, "source")
    names.unlink()
    finetune_model(synthetic_dataset, weights=weights)
    assert "Classes carried over: disc, square, triangle." in capsys.readouterr().out


@pytest.mark.slow
def test_timm_batch_norm_supports_freezing_and_cmbn():
    model = build_random_model("model.backbone.kind=timm").network.train()
    freeze_layers(model, 5)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert not any(norm.training or norm.weight.requires_grad for norm in norms[:5])
    assert norms[5].training and norms[5].weight.requires_grad
    images = torch.rand(4, 3, 64, 64)
    expected = model(images)
    convert_to_cmbn(model)
    assert len(list_cmbn_accumulators(model)) == len(norms) - 5
    torch.testing.assert_close(model(images), expected, atol=1e-3, rtol=0)
