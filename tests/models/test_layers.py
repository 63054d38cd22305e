import pytest
import torch
from torch.nn import functional
from torchvision.models.segmentation.deeplabv3 import ASPP as TorchvisionASPP
from torchvision.ops import SqueezeExcitation

from yolo4.models.layers.activations import build_activation
from yolo4.models.layers.attention import CBAM, SAM, PooledSAM, SqueezeExcite
from yolo4.models.layers.context import ASPP, RFB, SPP, GridSPP
from yolo4.models.layers.residual import ResidualStack

X = torch.randn(2, 32, 12, 8, generator=torch.Generator().manual_seed(0))


def copy_parameters(source_module, target_module):
    for source, target in zip(source_module.parameters(), target_module.parameters(), strict=True):
        target.data.copy_(source)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("sigmoid", lambda x: 1 / (1 + (-x).exp())),
        ("relu", lambda x: x.clamp(min=0)),
        ("leaky", lambda x: torch.maximum(x, 0.1 * x)),
        ("prelu", lambda x: torch.maximum(x, 0.25 * x)),
        ("relu6", lambda x: x.clamp(0, 6)),
        ("selu", lambda x: 1.050701 * torch.where(x > 0, x, 1.673263 * x.expm1())),
        ("silu", lambda x: x / (1 + (-x).exp())),
        ("hard_swish", lambda x: x * (x + 3).clamp(0, 6) / 6),
        ("mish", lambda x: x * x.exp().log1p().tanh()),
        ("torch.nn:Softsign", lambda x: x / (1 + x.abs())),
    ],
)
def test_activation_matches_formula(name, formula):
    torch.testing.assert_close(build_activation(name)(4 * X), formula(4 * X))


def test_squeeze_excite_matches_torchvision():
    block, reference = SqueezeExcite(32), SqueezeExcitation(32, 8)
    copy_parameters(block, reference)
    torch.testing.assert_close(block(X), reference(X))


def test_sam_gates_each_element():
    block = SAM(32)
    gate = functional.conv2d(X, block.gate.conv.weight)
    gate = functional.batch_norm(gate, None, None, training=True)
    torch.testing.assert_close(block(X), X * gate.sigmoid())


def test_pooled_sam_gates_each_position():
    block = PooledSAM(32)
    pooled = torch.stack([X.amax(1), X.mean(1)], 1)
    gate = functional.conv2d(pooled, block.gate.conv.weight, padding=3)
    gate = functional.batch_norm(gate, None, None, training=True)
    torch.testing.assert_close(block(X), X * gate.sigmoid())


def test_cbam_gates_channels_then_positions():
    block = CBAM(32)
    weight1, bias1, weight2, bias2 = (tensor.squeeze() for tensor in block.shared.parameters())

    def apply_mlp(x):
        return (x @ weight1.T + bias1).relu() @ weight2.T + bias2

    gate = (apply_mlp(X.mean((2, 3))) + apply_mlp(X.amax((2, 3)))).sigmoid()
    torch.testing.assert_close(block(X), block.spatial(X * gate[..., None, None]))


def test_spp_matches_max_pools_of_13_9_and_5():
    x = torch.randn(1, 4, 19, 19)
    pooled = [functional.max_pool2d(x, size, 1, size // 2) for size in (13, 9, 5, 1)]
    assert torch.equal(SPP(4, "relu")(x), torch.cat(pooled, 1))


@pytest.mark.parametrize(("height", "width"), [(12, 8), (5, 7), (2, 3)])
def test_grid_spp_matches_upsampled_adaptive_pooling(height, width):
    x = X[..., :height, :width]
    pooled = [
        functional.interpolate(functional.adaptive_max_pool2d(x, grid_size), (height, width))
        for grid_size in (1, 2, 4)
    ]
    assert torch.equal(GridSPP(32, "relu")(x), torch.cat([x, *pooled], 1))


def test_aspp_matches_torchvision():
    block, reference = ASPP(32, "relu").eval(), TorchvisionASPP(32, [3, 6, 9], 32).eval()
    copy_parameters(block.branches, reference.convs[:4])
    copy_parameters(block.merge, reference.project)
    _, pooling_conv, pooling_norm, _ = reference.convs[4]
    pooling_conv.weight.data = block.overall.conv.weight.data
    pooling_norm.bias.data = block.overall.conv.bias.data
    torch.testing.assert_close(block(X), reference(X), atol=1e-4, rtol=1e-4)


def test_rfb_branches_have_receptive_radii_of_2_4_and_7():
    for branch, radius in zip(RFB(32, "silu").eval().branches, (2, 4, 7), strict=True):
        x = torch.randn(1, 32, 21, 21, requires_grad=True)
        branch(x)[..., 10, 10].sum().backward()
        assert x.grad.abs().sum((0, 1, 2)).nonzero().max() - 10 == radius


def test_miwrc_is_normalized_sum_of_branch_and_skip_inputs():
    stack = ResidualStack([torch.nn.Tanh(), torch.nn.Tanh()], weighted=True)
    stack.blocks[1].add.weights.data = torch.tensor([[1.0], [2.0], [5.0]])
    first_output = (X.tanh() + X) / 2
    expected = (first_output.tanh() + 2 * first_output + 5 * X) / 8
    torch.testing.assert_close(stack(X), expected, atol=1e-3, rtol=0)
