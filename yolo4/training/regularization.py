"""The training forward pass: the model's, with dropout, DropConnect, DropBlock and DropPath."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolo4.config.schema import RegularizationConfig
from yolo4.errors import UserError
from yolo4.models.detection_model import DetectionModel
from yolo4.models.layers.residual import ResidualBlock
from yolo4.structures.head_outputs import HeadOutputs

RAMP_FRACTION = 0.85  # of the run, over which DropBlock's probability increases, as in Darknet


class RegularizedModel(nn.Module):
    """It has no saved state, so it cannot affect the inference model."""

    ramp: Tensor

    def __init__(self, network: DetectionModel, config: RegularizationConfig):
        super().__init__()
        self.network, self.config = network, config
        self.register_buffer("ramp", torch.zeros(()), persistent=False)
        self._hidden_convolutions = network.find_hidden_convolutions()
        blocks = [module for module in network.modules() if isinstance(module, ResidualBlock)]
        if config.droppath and not blocks:
            raise UserError("drop.droppath skips residual blocks, and this model has none.")
        for depth, block in enumerate(blocks, 1):
            block.drop_path_rate = config.droppath * depth / len(blocks)

    def set_progress(self, progress: float) -> None:
        if self.config.dropblock:
            self.ramp.fill_(min(1, progress / RAMP_FRACTION))

    def forward(self, images: Tensor) -> HeadOutputs:
        network, config = self.network, self.config
        feature_maps = self._drop_blocks(self._run_with_dropconnect("backbone", images))
        if not isinstance(network.neck, nn.Identity):
            feature_maps = self._drop_blocks(self._run_with_dropconnect("neck", feature_maps))
        if config.dropout:
            feature_maps = [drop_elements(x, config.dropout) for x in feature_maps]
        return self._run_with_dropconnect("head", feature_maps)

    def _drop_blocks(self, feature_maps: list[Tensor]) -> list[Tensor]:
        if not self.config.dropblock:
            return feature_maps
        return [
            drop_block(x, self.config.dropblock * self.ramp, self.config.block_size)
            for x in feature_maps
        ]

    def _run_with_dropconnect(self, submodule_name: str, inputs: Tensor | list[Tensor]) -> Any:
        submodule = getattr(self.network, submodule_name)
        if not self.config.dropconnect:
            return submodule(inputs)
        prefix = f"{submodule_name}."
        weights = {
            f"{name.removeprefix(prefix)}.weight": drop_elements(
                module.weight, self.config.dropconnect
            )
            for name, module in self._hidden_convolutions.items()
            if name.startswith(prefix) and module.weight.requires_grad
        }
        return torch.func.functional_call(submodule, weights, (inputs,), tie_weights=False)


def drop_elements(x: Tensor, drop_probability: float) -> Tensor:
    """Dropout. On a CPU, uniform sampling is several times faster than Bernoulli sampling."""
    return x * (
        torch.rand_like(x, dtype=torch.float32).ge_(drop_probability) / (1 - drop_probability)
    ).to(x.dtype)


def drop_block(x: Tensor, drop_probability: Tensor, size: int) -> Tensor:
    """DropBlock (Ghiasi et al. 2018): zero `drop_probability` of each channel in squares.

    The paper's seed rate ignores overlaps and edges, and so drops less than it states. Here
    blocks may extend past the edge, and each cell is covered by size² possible seeds.
    """
    seeds = functional.pad(x.detach(), (0, size - 1, 0, size - 1))
    keep_mask = torch.rand_like(seeds, dtype=torch.float32).lt_(
        (1 - drop_probability) ** (1 / size**2)
    )
    for axis in (2, 3):
        length = x.shape[axis]
        eroded = keep_mask.narrow(axis, 0, length)
        for shift in range(1, size):
            eroded = eroded * keep_mask.narrow(axis, shift, length)
        keep_mask = eroded
    return x * (keep_mask / keep_mask.mean().clamp(min=1e-6)).to(x.dtype)
