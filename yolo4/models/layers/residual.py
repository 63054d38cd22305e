"""The residual blocks of a backbone stage."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from yolo4.models.layers.elementwise import WeightedSum

MAX_WEIGHTED_SKIP_COUNT = 3


class ResidualBlock(nn.Module):
    """Adds its skip inputs to the output of `branch`, which takes the first of them."""

    def __init__(self, branch: nn.Module, add: WeightedSum):
        super().__init__()
        self.branch = branch
        self.add = add
        self.drop_path_rate = 0.0  # the probability that a training sample skips the branch

    def forward(self, *skip_inputs: Tensor) -> Tensor:
        x = self.branch(skip_inputs[0])
        if self.drop_path_rate and self.training:
            keep_mask = torch.rand(x.shape[0], 1, 1, 1, device=x.device) >= self.drop_path_rate
            x = x * (keep_mask.to(x.dtype) / (1 - self.drop_path_rate))
        return self.add(x, *skip_inputs)


class ResidualStack(nn.Module):
    """A sequence of residual blocks, one for each of `branches`.

    Args:
        weighted: Use multi-input weighted residual connections (MiWRC), in which each sum is a
            learned mix of its branch and the outputs of the last few blocks.
        activation: Applied after each sum.
    """

    def __init__(self, branches: Iterable[nn.Module], weighted: bool, activation: str = "linear"):
        super().__init__()
        self.max_skip_count = MAX_WEIGHTED_SKIP_COUNT if weighted else 1
        self.blocks = nn.ModuleList()
        for index, branch in enumerate(branches):
            skip_count = min(1 + index, self.max_skip_count)
            add = WeightedSum(1 + skip_count, int(weighted), activation=activation)
            self.blocks.append(ResidualBlock(branch, add))

    def forward(self, x: Tensor) -> Tensor:
        skip_inputs = [x]  # newest first
        for block in self.blocks:
            skip_inputs = [block(*skip_inputs), *skip_inputs][: self.max_skip_count]
        return skip_inputs[0]
