"""What the training-only variants of batch normalization (BN) have in common."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from yolo4.distributed.context import DistributedContext


class BatchNormReplacement(nn.BatchNorm2d):
    """Shares the tensors of `source`, so that the saved model has ordinary BN layers."""

    def __init__(self, source: nn.BatchNorm2d):
        super().__init__(source.num_features, source.eps, source.momentum)
        for name, child in source.named_children():  # timm's BN contains its activation
            self.add_module(name, child)
        self.load_state_dict(source.state_dict(keep_vars=True), assign=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.normalize_batch(x) if self.training else super().forward(x)
        for child in self.children():
            x = child(x)
        return x

    def normalize_batch(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        for running, current in ((self.running_mean, mean), (self.running_var, variance)):
            running.lerp_(current, self.momentum)  # type: ignore[union-attr, arg-type]


Replacement = TypeVar("Replacement", bound=BatchNormReplacement)


def convert_batch_norm(model: nn.Module, replacement_type: type[Replacement]) -> list[Replacement]:
    """Replace every trainable BN of `model`, and return the new layers."""
    replacements = []
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d) and child.affine and child.training:
                replacements.append(replacement_type(child))
                setattr(parent, name, replacements[-1])
    return replacements


def compute_batch_moments(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance. BN's kernel is many times faster than var_mean."""
    _, mean, inverse_std = torch.native_batch_norm(x, weight, weight, None, None, True, 0, 1e-12)
    return mean, inverse_std.pow(-2)


class BatchNormStatsSnapshot:
    """A copy of the running statistics of every trainable BN, to restore after a skipped step."""

    def __init__(self, model: nn.Module, device: torch.device):
        self._buffers = [torch.zeros(1, device=device)]  # a model may have no BN
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d) and module.training:
                self._buffers += [
                    b for b in (module.running_mean, module.running_var) if b is not None
                ]
        self._sizes = [len(buffer) for buffer in self._buffers]
        self._snapshot = self.flatten_stats()

    def flatten_stats(self) -> Tensor:
        return torch.cat(self._buffers)

    def average_over_ranks(self, distributed: DistributedContext) -> None:
        if distributed.world_size > 1:
            distributed.all_reduce_sum(average := self.flatten_stats() / distributed.world_size)
            torch._foreach_copy_(self._buffers, average.split(self._sizes))

    def commit_or_rollback(self, should_commit: Tensor | bool) -> None:
        condition = torch.as_tensor(should_commit, device=self._snapshot.device)
        torch.where(condition, self.flatten_stats(), self._snapshot, out=self._snapshot)
        torch._foreach_copy_(self._buffers, self._snapshot.split(self._sizes))
