import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.helpers import load_config_with_anchors
from yolo4.config.schema import RegularizationConfig
from yolo4.models.factory import build_model
from yolo4.models.layers.elementwise import WeightedSum
from yolo4.models.layers.residual import ResidualBlock
from yolo4.training.regularization import RegularizedModel, drop_block, drop_elements


@pytest.mark.parametrize(("drop_probability", "size"), [(0.1, 3), (0.3, 7), (0.5, 1), (0.0, 3)])
def test_dropblock_drops_the_given_fraction_in_complete_squares(drop_probability, size):
    torch.manual_seed(0)
    output = drop_block(torch.ones(16, 128, 12, 12), torch.tensor(drop_probability), size)
    drop_mask = (output == 0).float()
    assert drop_mask.mean().item() == pytest.approx(drop_probability, abs=0.015)
    assert output.mean().item() == pytest.approx(1, abs=1e-4)
    padded_mask = functional.pad(drop_mask, (size - 1,) * 4, value=1)
    eroded_mask = -functional.max_pool2d(-padded_mask, size, 1)
    assert torch.equal(functional.max_pool2d(eroded_mask, size, 1), drop_mask)


def test_dropblock_probability_increases_with_progress():
    model = build_model(load_config_with_anchors("model.width=0.25").model, 2).eval()
    regularized_model = RegularizedModel(model, RegularizationConfig(dropblock=0.3))
    images = torch.rand(1, 3, 64, 64)
    expected = model(images).box_logits
    assert torch.equal(regularized_model(images).box_logits, expected)
    for progress, ramp in ((0.425, 0.5), (0.9, 1)):
        regularized_model.set_progress(progress)
        assert regularized_model.ramp == ramp
        assert not torch.equal(regularized_model(images).box_logits, expected)


def test_dropout_preserves_the_mean():
    output = drop_elements(torch.ones(100_000), 0.2)
    assert output.unique().tolist() == [0, 1.25]
    assert output.mean().item() == pytest.approx(1, abs=0.01)


def test_dropconnect_masks_weights_without_modifying_them():
    model = build_model(load_config_with_anchors().model, 2)
    convolution = model.backbone.stages[1].down.conv
    initial_weight = convolution.weight.clone()
    regularized_model = RegularizedModel(model, RegularizationConfig(dropconnect=0.3))
    regularized_model(torch.rand(2, 3, 96, 96)).box_logits.square().sum().backward()
    assert (convolution.weight.grad == 0).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert torch.equal(convolution.weight, initial_weight)


def test_droppath_skips_the_branch_per_sample_in_training_mode_only():
    block = ResidualBlock(nn.Identity(), WeightedSum(2, 0))
    block.drop_path_rate = 0.5
    x = torch.ones(4000, 2, 2, 2)
    minimums, maximums = block(x).flatten(1).aminmax(dim=1)
    assert torch.equal(minimums, maximums) and minimums.unique().tolist() == [1, 3]
    assert minimums.mean().item() == pytest.approx(2, abs=0.1)
    assert torch.equal(block.eval()(x), 2 * x)
