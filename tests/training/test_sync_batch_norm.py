"""tests/training/test_distributed.py compares both implementations with one process."""

import copy

import pytest
import torch
from torch import nn

from yolo4.distributed.context import SINGLE_PROCESS
from yolo4.training.batch_norm import BatchNormStatsSnapshot
from yolo4.training.sync_batch_norm import convert_to_sync_batch_norm


class BatchNormAct(nn.BatchNorm2d):
    """A BN layer that contains its activation, as timm's does."""

    def __init__(self, channel_count):
        super().__init__(channel_count, eps=1e-3, momentum=0.03)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_single_rank_equals_batch_norm(device_type):
    """Without a process group, the CUDA implementation accepts CPU tensors."""
    reference = nn.Sequential(BatchNormAct(4), nn.BatchNorm2d(4).eval())
    model = copy.deepcopy(reference)
    weight, frozen_layer = model[0].weight, model[1]
    convert_to_sync_batch_norm(model, torch.device(device_type), SINGLE_PROCESS)
    assert isinstance(model[0], nn.SyncBatchNorm) == (device_type == "cuda")
    assert model[0].weight is weight and model[1] is frozen_layer
    assert list(model.state_dict()) == list(reference.state_dict())

    snapshot = BatchNormStatsSnapshot(model, torch.device("cpu"))
    x = torch.randn(3, 4, 5, 5, requires_grad=True)
    results = []
    for module in (model, reference):
        output = module(x)
        gradients = torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])
        results.append([output, gradients, module[0].running_var, module.eval()(x)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    snapshot.commit_or_rollback(False)
    assert model[0].running_var.tolist() == [1] * 4
