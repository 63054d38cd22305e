import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers import build_random_model
from yolo4.inference.backends.winograd import WinogradConv, convert_to_winograd
from yolo4.models.layers.conv import ConvNormAct


def has_winograd_conv(model):
    return any(isinstance(module, WinogradConv) for module in model.modules())


@given(st.integers(1, 2), st.integers(1, 40), st.integers(3, 40), st.booleans())
@torch.no_grad()
def test_output_equals_direct_convolution_at_any_size(batch_size, height, width, has_bias):
    conv = WinogradConv(5, 7, 3, padding=1, bias=has_bias)
    conv.transform_weight()
    x = torch.randn(batch_size, 5, height, width)
    expected = nn.functional.conv2d(x, conv.weight, conv.bias, padding=1)
    torch.testing.assert_close(conv(x), expected, atol=1e-4, rtol=0)


def test_conversion_returns_a_copy_with_the_same_output():
    source = build_random_model(recipe="yolov4-tiny").network.fuse()
    converted = convert_to_winograd(source)
    assert has_winograd_conv(converted)
    assert not has_winograd_conv(source)
    images = torch.rand(2, 3, 160, 96)
    torch.testing.assert_close(converted(images), source(images), atol=1e-3, rtol=0)


def test_subclass_and_reflection_padding_are_not_converted():
    class CustomConv(nn.Conv2d):
        pass

    block = ConvNormAct(64, 64, 3, "relu")
    assert has_winograd_conv(convert_to_winograd(block))
    for conv in (CustomConv(64, 64, 3, 1, 1), nn.Conv2d(64, 64, 3, 1, 1, padding_mode="reflect")):
        block.conv = conv
        assert not has_winograd_conv(convert_to_winograd(block))
