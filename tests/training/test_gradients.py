from types import SimpleNamespace

import pytest
import torch
from torch import nn

from yolo4.training.gradients import GradientBuffer


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))


def compute_flat_gradient(model, inputs):
    gradients = torch.autograd.grad(model(inputs).sum(), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def build_two_equal_ranks(events):
    def start_all_reduce_sum(tensor):
        events.append("all_reduce")
        return lambda: tensor.mul_(2)

    return SimpleNamespace(world_size=2, start_all_reduce_sum=start_all_reduce_sum)


@pytest.mark.parametrize(("max_norm", "expected_norm"), [(2, 2), (0, 24), (100, 24)])
def test_gradient_is_unscaled_and_then_clipped(max_norm, expected_norm):
    gradients = GradientBuffer(list(build_model().parameters()))
    gradients.flat.fill_(1024)  # 576 elements
    assert gradients.unscale_and_clip(torch.tensor(1024.0), max_norm)
    norm = nn.utils.get_total_norm([parameter.grad for parameter in gradients.parameters])
    assert norm.item() == pytest.approx(expected_norm, rel=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_all_reduce_overlaps_only_the_last_backward_pass(overlap):
    model = build_model()
    inputs = torch.randn(4, 8)
    events = []
    gradients = GradientBuffer(list(model.parameters()), build_two_equal_ranks(events))
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    gradients.accumulate(model(inputs[:2]).sum())
    with gradients.overlap_all_reduce(overlap):
        gradients.accumulate(model(inputs[2:]).sum())
    gradients.finish_all_reduce()
    assert events[0] == "first layer" and events.count("all_reduce") == 4
    assert (events[1:4] == ["all_reduce"] * 3) == overlap
    torch.testing.assert_close(gradients.flat, 2 * compute_flat_gradient(model, inputs))


def test_backward_pass_is_repeatable_after_its_first_buckets_have_started():
    model = build_model()
    inputs = torch.randn(4, 8)
    events = []
    gradients = GradientBuffer(list(model.parameters()), build_two_equal_ranks(events))

    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    hook = model[3].weight.register_hook(run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError), gradients.overlap_all_reduce(True):
        gradients.accumulate(model(inputs).sum())
    assert 0 < len(events) < 4
    hook.remove()
    gradients.accumulate(model(inputs[:2]).sum())
    with gradients.overlap_all_reduce(True):
        gradients.accumulate(model(inputs[2:]).sum())
    gradients.finish_all_reduce()
    assert len(events) == 4
    torch.testing.assert_close(gradients.flat, 2 * compute_flat_gradient(model, inputs))
