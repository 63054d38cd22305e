import pytest
import torch

from yolo4.models import NeckSpec
from yolo4.models.factory import NECKS

SPEC = NeckSpec([32] * 3, width=1, conv_count=1, context="none", activation="silu")
FEATURE_MAPS = [torch.randn(2, 32, side, side) for side in (8, 4, 2)]


@pytest.mark.parametrize(
    ("kind", "expected_levels"),
    [
        ("none", [[0], [1], [2]]),
        ("skip", [[0, 2], [1, 2], [2]]),
        ("fpn", [[0, 1, 2], [1, 2], [2]]),
        *((kind, [[0, 1, 2]] * 3) for kind in ("pan", "sfam", "asff", "bifpn")),
    ],
)
def test_each_output_depends_on_expected_input_levels(kind, expected_levels):
    inputs = [x.clone().requires_grad_() for x in FEATURE_MAPS]
    neck = NECKS[kind](SPEC._replace(width=0.5))
    outputs = neck(inputs)
    assert [output.shape[1] for output in outputs] == neck.out_channels
    for output, expected in zip(outputs, expected_levels, strict=True):
        gradients = torch.autograd.grad(
            output.square().sum(), inputs, retain_graph=True, allow_unused=True
        )
        assert [level for level in range(3) if gradients[level] is not None] == expected


def test_asff_mixes_levels_by_softmax():
    block = NECKS["asff"](SPEC).fusions[1]
    block.weigh.conv.weight.data.zero_()
    block.weigh.conv.bias.data = torch.tensor([1.0, 3.0, 4.0]).log()
    fine, middle, coarse = (resize(x) for resize, x in zip(block.resize, FEATURE_MAPS, strict=True))
    assert middle is FEATURE_MAPS[1]
    expected = block.merge((fine + 3 * middle + 4 * coarse) / 8)
    torch.testing.assert_close(block(FEATURE_MAPS), expected, atol=1e-4, rtol=0)


def test_bifpn_layer_matches_graph_of_paper():
    layer = NECKS["bifpn"](SPEC).rounds[0]
    upsample, downsample = torch.nn.Upsample(scale_factor=2), torch.nn.MaxPool2d(2)
    fine, middle, coarse = FEATURE_MAPS
    top_down = layer.convs[0]((middle + upsample(coarse)) / 2)
    fine = layer.convs[1]((fine + upsample(top_down)) / 2)
    middle = layer.convs[2]((middle + top_down + downsample(fine)) / 3)
    coarse = layer.convs[3]((coarse + downsample(middle)) / 2)
    torch.testing.assert_close(layer(FEATURE_MAPS), [fine, middle, coarse], atol=1e-3, rtol=0)
