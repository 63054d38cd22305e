import copy

import pytest
import torch

from tests.helpers import load_config_with_anchors
from yolo4.models.factory import build_model
from yolo4.optim.adamw import BETA2
from yolo4.optim.ema import ModelEma
from yolo4.optim.factory import build_optimizer, set_hyperparameters
from yolo4.optim.muon import (
    MAX_BLOCK_ROWS,
    NEWTON_SCHULZ_COEFFICIENTS,
    NEWTON_SCHULZ_STEPS,
    orthogonalize,
)
from yolo4.training.resolve import resolve_optimizer_settings

all_optimizers = pytest.mark.parametrize("name", ["muon", "adamw", "sgd"])


def build_model_and_optimizer(*overrides):
    config = load_config_with_anchors("model.width=0.5", *overrides)
    torch.manual_seed(0)
    model = build_model(config.model, 2).to(memory_format=torch.channels_last)
    settings = resolve_optimizer_settings(config.train)
    optimizer = build_optimizer(model, settings)
    set_hyperparameters(optimizer, 0.01, settings.get_weight_decay(0))
    return model, optimizer


def randomize_gradients(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)


@pytest.mark.parametrize(
    ("name", "build_reference"),
    [
        ("sgd", lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.9, nesterov=True)),
        ("adamw", lambda groups: torch.optim.AdamW(groups, 0.01, betas=(0.9, BETA2))),
    ],
)
def test_equals_torch_optim_with_decay_on_hidden_weights_only(name, build_reference):
    model, optimizer = build_model_and_optimizer(
        f"train.optimizer={name}", "train.weight_decay=0.1", "train.momentum=0.9"
    )
    reference_model = copy.deepcopy(model)
    reference = build_reference(
        [
            {"params": [parameter], "weight_decay": 0.1 if key.endswith("conv.weight") else 0}
            for key, parameter in reference_model.named_parameters()
        ]
    )
    for step in range(3):
        randomize_gradients(model, step)
        randomize_gradients(reference_model, step)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


@pytest.mark.parametrize(
    ("overrides", "multiplier"), [("", 3), ("train.adamw_lr=2", 2), ("train.optimizer=adamw", 1)]
)
def test_adamw_lr_multiplier_applies_only_with_muon(overrides, multiplier):
    model, optimizer = build_model_and_optimizer(*overrides.split())
    bias = model.head.levels[0].predict.bias
    initial_bias = bias.detach().clone()
    randomize_gradients(model, 0)
    bias.grad.fill_(1)
    optimizer.step()  # the size of AdamW's first step is its learning rate
    torch.testing.assert_close(initial_bias - bias, torch.full_like(bias, 0.01 * multiplier))


def test_muon_equals_torch_muon_on_each_block_of_filters():
    model, optimizer = build_model_and_optimizer(
        "model.width=1", "train.weight_decay=0.1", "train.momentum=0.85"
    )
    weight = model.backbone.stages[0].down.conv.weight
    initial_weight = weight.detach().flatten(1).clone()
    blocks = [block.clone().requires_grad_() for block in initial_weight.split(MAX_BLOCK_ROWS)]
    reference = torch.optim.Muon(
        blocks, 0.01, 0.1, 0.85, ns_steps=NEWTON_SCHULZ_STEPS, adjust_lr_fn="match_rms_adamw"
    )
    for step in range(3):
        randomize_gradients(model, step)
        for block, grad in zip(blocks, weight.grad.flatten(1).split(MAX_BLOCK_ROWS), strict=True):
            block.grad = grad.clone()
        optimizer.step()
        reference.step()
    actual, expected = weight.flatten(1) - initial_weight, torch.cat(blocks) - initial_weight
    assert len(blocks) > 1
    assert (actual - expected).norm() < 0.03 * expected.norm()  # the reference computes in bf16


@pytest.mark.parametrize("rank", [1, 4, 32])
def test_orthogonalize_equals_plain_newton_schulz_in_float64(rank):
    torch.manual_seed(0)
    batches = [torch.randn(3, 32, rank) @ torch.randn(3, rank, n) * 1e-4 for n in (16, 288)]
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    expected = []
    for x in (x.double() / x.norm(dim=(1, 2), keepdim=True) for x in batches):
        for _ in range(NEWTON_SCHULZ_STEPS):
            x = a * x + (b * x @ x.mT + c * x @ x.mT @ x @ x.mT) @ x
        expected.append(0.2 * max(x.shape[1:]) ** 0.5 * x.float())
    orthogonalize(batches)
    torch.testing.assert_close(batches, expected, atol=2e-3, rtol=0)


@all_optimizers
def test_state_is_restored_by_parameter_name(name):
    model, optimizer = build_model_and_optimizer(f"train.optimizer={name}")
    randomize_gradients(model, 0)
    optimizer.step()
    state = copy.deepcopy(optimizer.state_dict())
    assert state.keys() == dict(model.named_parameters()).keys()

    restored_model, restored = build_model_and_optimizer(f"train.optimizer={name}")
    restored_model.load_state_dict(model.state_dict())
    restored.load_state_dict(dict(reversed(state.items())))
    for each_model, each_optimizer in ((model, optimizer), (restored_model, restored)):
        randomize_gradients(each_model, 1)
        each_optimizer.step()
    torch.testing.assert_close(restored_model.state_dict(), model.state_dict(), atol=0, rtol=0)
    del state["head.levels.0.predict.bias"]
    with pytest.raises(KeyError, match=r"head\.levels\.0\.predict\.bias"):
        restored.load_state_dict(state)


@all_optimizers
def test_torch_lr_scheduler_drives_the_optimizer(name):
    model, optimizer = build_model_and_optimizer(f"train.optimizer={name}")
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.0)
    initial_state = copy.deepcopy(model.state_dict())
    randomize_gradients(model, 0)
    assert optimizer.step(lambda: 7.0) == 7.0
    torch.testing.assert_close(model.state_dict(), initial_state, atol=0, rtol=0)


def test_ema_horizon_grows_with_the_steps():
    model, _ = build_model_and_optimizer()
    ema, bias = ModelEma(model, horizon_fraction=0.1), model.head.levels[0].predict.bias
    for step in range(1000):
        bias.data.fill_(step)
        ema.update(step)
    lag = 999 - ema.model.head.levels[0].predict.bias[0]
    assert lag == pytest.approx(1000 / 11, rel=0.02)
