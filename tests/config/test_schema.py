import pytest

from yolo4 import UserError
from yolo4.config.loading import load_config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.weights_cfg=a.cfg", "--cfg and --names describe --weights"),
        ("train.weights_names=a.names", "--cfg and --names describe --weights"),
        ("train.freeze=3", "train.freeze needs trained weights"),
        ("train.cmbn=on", "needs train.accumulate"),
        ("train.cmbn=on train.accumulate=2 train.sync_bn=on", "choose one"),
        ("train.dynamic_batch=on", "needs train.random_shapes"),
        ("drop.droppath=on model.backbone.kind=timm", "skips residual branches"),
        ("data.cache_directory=cache", "needs data.cache=disk"),
        ("inference.tile=32", "expected 0, or 64 or more"),
    ],
)
def test_option_without_its_requirement_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("small", settings.split())


def test_pretrained_timm_backbone_can_be_frozen():
    settings = ["model.backbone.kind=timm", "model.backbone.pretrained=on", "train.freeze=on"]
    assert load_config("small", settings).train.freeze == "backbone"
