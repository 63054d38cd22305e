import pytest
import torch

from tests.helpers import (
    FAST_OVERRIDES,
    build_batches,
    load_config_with_anchors,
    make_random_boxes,
    make_targets,
)
from tests.training.helpers import CPU, build_seeded_step
from yolo4.data.batches import BatchRequest
from yolo4.losses.factory import build_loss
from yolo4.models.factory import build_model, build_seeded_model
from yolo4.training.cmbn import convert_to_cmbn
from yolo4.training.regularization import RegularizedModel
from yolo4.training.resolve import resolve_step_settings
from yolo4.training.train_step import build_train_step

SGD_OVERRIDES = [*FAST_OVERRIDES, "train.optimizer=sgd", "train.precision=fp32"]


def test_accumulating_a_batch_twice_equals_one_step_on_it(synthetic_dataset):
    parameters = []
    for count in (1, 2):
        overrides = [*SGD_OVERRIDES, "train.clip=0", f"train.accumulate={count}"]
        config = load_config_with_anchors(*overrides)
        batch = build_batches(config, synthetic_dataset).build_batch(BatchRequest(0))
        train_step = build_seeded_step(config)
        train_step.run([batch] * count, 0, 0.1)
        parameters.append(list(train_step.model.parameters()))
    torch.testing.assert_close(*parameters)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_nonfinite_step_changes_no_state(synthetic_dataset, optimizer):
    config = load_config_with_anchors(
        *FAST_OVERRIDES, f"train.optimizer={optimizer}", "train.ema=0"
    )
    batch = build_batches(config, synthetic_dataset).build_batch(BatchRequest(0))
    nan_batch = batch._replace(color_matrices=batch.color_matrices * torch.nan)
    states = []
    for batches_by_step in ({0: batch, 2: batch}, {0: batch, 1: nan_batch, 2: batch}):
        train_step = build_seeded_step(config)
        for step, step_batch in batches_by_step.items():
            train_step.run([step_batch], step, 0.01)
        state = train_step.state_dict()
        state["model"] = {k: v for k, v in state["model"].items() if v.is_floating_point()}
        states.append(state)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_out_of_memory_splits_the_batch_for_the_same_update(synthetic_dataset):
    config = load_config_with_anchors(*SGD_OVERRIDES, "train.batch=5")
    batch = build_batches(config, synthetic_dataset).build_batch(BatchRequest(0))
    settings = resolve_step_settings(config, CPU)
    reference_step, limited_step = (
        build_train_step(config, build_seeded_model(config, 3).eval(), settings) for _ in range(2)
    )

    def limit_batch_size(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    limited_step.model.head.levels[0].register_forward_pre_hook(limit_batch_size)
    expected_losses = reference_step.run([batch], 0, 0.1)
    torch.testing.assert_close(limited_step.run([batch], 0, 0.1), expected_losses)
    torch.testing.assert_close(limited_step.model.state_dict(), reference_step.model.state_dict())
    assert limited_step.micro_batch_count == 4


@pytest.mark.parametrize("device", ["meta", pytest.param("cpu", marks=pytest.mark.slow)])
def test_forward_pass_and_loss_read_no_values_and_form_one_graph(device):
    config = load_config_with_anchors(
        *FAST_OVERRIDES,
        *(f"drop.{key}=on" for key in ("dropout", "dropconnect", "dropblock", "droppath")),
        *(f"loss.{key}=on" for key in ("focal", "ohem", "label_smoothing")),
        "model.head.uncertainty=kl",
        "model.neck.context=grid_spp",
        "model.neck.attention=cbam",
        "model.backbone.miwrc=on",
    )
    model = build_model(config.model, 3).to(device)
    convert_to_cmbn(model)
    regularized_model = RegularizedModel(model, config.drop).to(device)
    loss = build_loss(config.loss, model.head)
    grid = model.head.build_grid((128, 128), torch.device(device))
    targets = make_targets(
        make_random_boxes(torch.Generator().manual_seed(0), 2, 4),
        weights=torch.tensor([[1, 0.4, 1, 0], [1, 1, 0, 0]]),
        crowds=torch.tensor([[[0.0, 0, 40, 30]], [[0, 0, 0, 0]]]),
    )
    targets = targets._make(tensor.to(device) for tensor in targets)

    def compute_loss(images):
        sums, normalizer = loss(regularized_model(images), targets, grid)
        return sums.sum() / normalizer

    if device == "cpu":
        torch.compiler.reset()
        compute_loss = torch.compile(compute_loss, fullgraph=True, backend="eager")
    compute_loss(torch.rand(2, 3, 128, 128, device=device)).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
