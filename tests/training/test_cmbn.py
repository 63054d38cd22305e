import copy

import pytest
import torch
from torch import nn

from yolo4.training.cmbn import convert_to_cmbn, list_cmbn_accumulators


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_cmbn_equals_batch_norm_over_the_mini_batches_so_far(dtype, tolerance):
    reference = nn.Sequential(nn.BatchNorm2d(4))
    reference[0].weight.data.uniform_(0.5, 1)
    model = copy.deepcopy(reference)
    weight = model[0].weight
    convert_to_cmbn(model)
    (accumulator,) = list_cmbn_accumulators(model)
    assert list(model.state_dict()) == list(reference.state_dict()) and model[0].weight is weight
    for _ in range(2):
        accumulator.zero_()
        batches = [(torch.randn(3, 4, 5, 5) * (1 + index) + index).to(dtype) for index in range(3)]
        for index, batch in enumerate(batches):
            expected = reference(torch.cat(batches[: index + 1]))[-3:]
            torch.testing.assert_close(model(batch), expected, atol=tolerance, rtol=0)


def test_first_mini_batch_has_the_gradients_of_batch_norm():
    reference = nn.Sequential(nn.BatchNorm2d(4))
    model = copy.deepcopy(reference)
    convert_to_cmbn(model)
    x = torch.randn(3, 4, 5, 5, requires_grad=True)
    gradients = [
        torch.autograd.grad(module(x).sin().sum(), [x, *module.parameters()])
        for module in (model, reference)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
