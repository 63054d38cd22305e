import pytest
import torch
from torch import nn

from tests.helpers import build_random_model, load_config_with_anchors
from yolo4 import UserError
from yolo4.models import ConvNormAct, CoupledHead
from yolo4.models.factory import build_model
from yolo4.serialization.darknet_trace import trace_layers


class CustomBlock(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(self, x)


class ResidualConvNormAct(ConvNormAct):
    def forward(self, x):
        return x + super().forward(x)


@pytest.fixture
def network():
    with torch.device("meta"):
        return build_model(load_config_with_anchors("model.depth=0.1").model, 2)


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(CustomBlock(lambda block, x: x * block.scale), id="parameter"),
        pytest.param(CustomBlock(lambda _, x: x + torch.ones(1)), id="constant"),
        pytest.param(CustomBlock(lambda _, x: x if x.sum() > 0 else -x), id="control flow"),
        pytest.param(CustomBlock(lambda _, x: x.view(len(x), -1)), id="len"),
        pytest.param(CustomBlock(lambda _, x: nn.Sigmoid()(x)), id="unregistered module"),
        pytest.param(CustomBlock(lambda _, x: torch.cat(x.chunk(2, 1), 1)), id="chunks"),
        pytest.param(ResidualConvNormAct(8, 8, 1, "relu"), id="overridden forward"),
        pytest.param(nn.Upsample(scale_factor=2.0, mode="bilinear"), id="bilinear"),
        pytest.param(nn.MaxPool2d((1, 3), 1, (0, 1)), id="rectangular pooling"),
    ],
)
def test_error_names_a_custom_block_without_a_darknet_equivalent(network, block):
    network.head.levels[1].attention = block
    with pytest.raises(UserError, match=r"at head\.levels\.1\.attention\S* has no Darknet equiv"):
        trace_layers(network)


def test_custom_block_of_darknet_layers_is_traced(network):
    layer_count = len(trace_layers(network))
    network.head.levels[1].attention = nn.Sequential(ConvNormAct(8, 8, 1, "relu"), nn.Dropout())
    assert len(trace_layers(network)) == layer_count + 2


def test_custom_head_is_rejected(network):
    class CustomHead(CoupledHead):
        pass

    network.head = CustomHead(network.head.spec)
    with pytest.raises(UserError, match="CustomHead block at head has no Darknet equivalent"):
        trace_layers(network)


@pytest.mark.slow
def test_timm_backbone_is_rejected():
    model = build_random_model("model.backbone.kind=timm", "model.backbone.name=test_resnet")
    with pytest.raises(UserError, match="TimmBackbone block at backbone has no Darknet equivalent"):
        trace_layers(model.network)
