import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers import build_random_model
from yolo4.inference.backends import onednn
from yolo4.inference.backends.onednn import (
    PrepackedConv2d,
    PrepackedConvAct,
    can_prepack,
    prepack_weights,
)
from yolo4.inference.backends.winograd import convert_to_winograd
from yolo4.inference.detector import Detector
from yolo4.models.detection_model import DetectionModel
from yolo4.models.layers.activations import ACTIVATIONS
from yolo4.models.layers.conv import ConvNormAct

pytestmark = pytest.mark.skipif(not can_prepack(torch.float32), reason="needs oneDNN on x86")
INPUT_SHAPES = st.tuples(st.integers(1, 3), st.just(8), st.integers(5, 30), st.integers(5, 30))


class SequentialHead(nn.Sequential):
    def get_output_layers(self):
        return [layer for layer in self if isinstance(layer, nn.Conv2d)]


class ScaledConv(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class ResidualConvNormAct(ConvNormAct):
    def forward(self, x):
        return x + super().forward(x)


class WeightReader(nn.Module):
    """Uses the weight of a layer without calling the layer."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x):
        return nn.functional.conv2d(x, self.conv.weight, padding=self.conv.padding)


def build_block(activation="relu", **replacements):
    block = ConvNormAct(8, 8, 3, activation, use_norm=False)
    for name, module in replacements.items():
        block.set_submodule(name, module)
    return block


def add_hook(module):
    module.register_forward_hook(lambda _module, _inputs, output: output + 1)
    return module


def build_tied_layers():
    block = build_block()
    return [
        block,
        block.conv,
        build_block("silu", conv=block.conv),
        WeightReader(block.conv),
        block,
    ]


@torch.no_grad()
def prepack_and_compare(*layers):
    """Assert that prepacking preserves the output of `layers`, and return the converted ones."""
    model = DetectionModel(nn.Identity(), nn.Identity(), SequentialHead(*layers))
    x = 10 * torch.randn(2, 8, 9, 7, generator=torch.Generator().manual_seed(0))
    prepacked = prepack_weights(model)
    torch.testing.assert_close(prepacked(x), model(x), atol=1e-4, rtol=0)
    return prepacked.head


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_preserved(activation):
    (block,) = prepack_and_compare(build_block(activation))
    assert isinstance(block.conv, PrepackedConv2d)
    is_fused = activation in ("linear", "leaky", "relu", "silu", "hard_swish")
    assert isinstance(block, PrepackedConvAct) == is_fused


@pytest.mark.parametrize(
    "build_layers",
    [
        pytest.param(lambda: [ScaledConv(8, 8, 1)], id="output subclass"),
        pytest.param(lambda: [build_block(conv=ScaledConv(8, 8, 1))], id="hidden subclass"),
        pytest.param(lambda: [ResidualConvNormAct(8, 8, 3, "relu", use_norm=False)], id="block"),
        pytest.param(lambda: [nn.Conv2d(8, 8, 3, padding="same")], id="string padding"),
        pytest.param(lambda: [nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect")], id="reflection"),
        pytest.param(lambda: [nn.Conv2d(8, 8, 1, bias=False)], id="no bias"),
        pytest.param(lambda: [build_block(conv=add_hook(nn.Conv2d(8, 8, 1)))], id="conv hook"),
        pytest.param(lambda: [build_block(norm=add_hook(nn.Identity()))], id="norm hook"),
        pytest.param(lambda: [build_block(norm=nn.GroupNorm(2, 8))], id="other norm"),
        pytest.param(
            lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1))], id="parametrized"
        ),
        pytest.param(build_tied_layers, id="tied"),
    ],
)
def test_custom_layers_keep_their_output(build_layers):
    prepack_and_compare(*build_layers())


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.LeakyReLU(0.3), add_hook(nn.ReLU())])
def test_replaced_activation_is_preserved(activation):
    block = build_block("leaky")
    block.activation = activation
    prepack_and_compare(block)


@given(
    st.lists(INPUT_SHAPES, min_size=2, max_size=3),
    st.sampled_from([1, 2, 3]),
    st.fixed_dictionaries(
        {
            "stride": st.integers(1, 2),
            "dilation": st.integers(1, 2),
            "padding": st.integers(0, 2),
            "groups": st.sampled_from([1, 2, 8]),
        }
    ),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
@torch.inference_mode()
def test_output_equals_conv2d_as_shapes_change(shapes, kernel_size, geometry, memory_format):
    conv = nn.Conv2d(8, 8, kernel_size, **geometry)
    prepacked = PrepackedConv2d(8, 8, kernel_size, **geometry)
    prepacked.load_state_dict(conv.state_dict())
    for shape in shapes:
        x = torch.randn(shape).contiguous(memory_format=memory_format)
        channel_slice = x.repeat(1, 2, 1, 1).contiguous(memory_format=memory_format)[:, 8:]
        for inputs in (x, channel_slice, x[0]):
            torch.testing.assert_close(prepacked(inputs), conv(inputs), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("recipe", ["small", "yolov4-tiny"])
def test_passes_preserve_the_output_and_leave_their_input_unchanged(recipe, dtype, tolerance):
    if not can_prepack(dtype):
        pytest.skip("this CPU has no bf16")
    source = build_random_model(recipe=recipe).network.fuse()
    images = torch.rand(2, 3, 160, 96)
    expected = source(images)
    source_layers = repr(source.to(dtype))
    network = convert_to_winograd(source) if dtype == torch.float32 else source
    network = prepack_weights(network)
    actual = network(images.to(dtype))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)
    network.double()
    assert repr(source) == source_layers != repr(network)
    assert {parameter.dtype for parameter in source.parameters()} == {dtype}


@torch.no_grad()
def test_prepacked_layers_can_be_copied_after_a_call():
    layers = prepack_and_compare(build_block())
    x = torch.randn(1, 8, 5, 5)
    for duplicate in (copy.deepcopy(layers), pickle.loads(pickle.dumps(layers))):
        assert torch.equal(duplicate(x), layers(x))


def test_detector_works_without_the_private_operators(monkeypatch, request):
    model = build_random_model("device=cpu", "data.size=64", "model.width=0.25")
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    (expected,) = Detector(model, 0.001).predict(image)
    monkeypatch.setattr(onednn, "_operators", SimpleNamespace())
    can_prepack.cache_clear()
    request.addfinalizer(can_prepack.cache_clear)
    (actual,) = Detector(model, 0.001).predict(image)
    assert len(expected) > 0
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)
