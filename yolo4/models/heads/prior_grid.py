"""The layout of a head's priors for one input size."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo4.models.heads.box_coder import BoxCoder, Priors
from yolo4.ops.indexing import batched_gather
from yolo4.structures.head_outputs import HeadOutputs, Predictions


class PriorGrid(NamedTuple):
    """N priors in L levels, with A in each cell. They are ordered by level, row, column, then A."""

    strides: Tensor  # [L]
    shapes: Tensor  # [L, 2] columns and rows
    offsets: Tensor  # [L] index of each level's first prior
    xy_scales: Tensor  # [L]
    prior_sizes: Tensor  # [L, A, 2] in input pixels
    table: Tensor  # [N, 6], see Priors.from_table
    box_coder: BoxCoder

    def get_priors(self, indices: Tensor | None = None) -> Priors:
        """Return the priors at `indices` of any shape, or all N."""
        return Priors.from_table(self.table if indices is None else self.table[indices])

    def decode_boxes(self, outputs: HeadOutputs, indices: Tensor | None = None) -> Tensor:
        """Return the [B, ..., 4] xyxy boxes of the priors at [B, ...] `indices`, or of all N."""
        box_logits = outputs.box_logits
        if indices is not None:
            box_logits = batched_gather(box_logits, indices)
        return self.box_coder.decode_boxes(box_logits, self.get_priors(indices))

    def decode(self, outputs: HeadOutputs, indices: Tensor | None = None) -> Predictions:
        """Return the predictions of the priors at [B, ...] `indices`, or of all N."""
        if indices is not None:
            outputs = gather_outputs(outputs, indices)
        return self.box_coder.decode(outputs, self.get_priors(indices))


def gather_outputs(outputs: HeadOutputs, indices: Tensor) -> HeadOutputs:
    """Return the outputs of the priors at [B, ...] `indices`."""
    uncertainty_logits = outputs.uncertainty_logits
    if uncertainty_logits is not None:
        uncertainty_logits = batched_gather(uncertainty_logits, indices)
    return HeadOutputs(
        batched_gather(outputs.box_logits, indices),
        outputs.objectness_logits.gather(1, indices.flatten(1)).view_as(indices),
        batched_gather(outputs.class_logits, indices),
        uncertainty_logits,
    )


def generate_level_priors(
    input_size: tuple[int, int], stride: int, sizes: Sequence[Sequence[float]], xy_scale: float
) -> Tensor:
    """Return one level's rows of `PriorGrid.table`. In an export, `input_size` is symbolic."""
    x, y = ((torch.arange(side // stride) + 0.5) * stride for side in input_size)
    constant_columns = torch.tensor([[0.0, 0.0, *size, stride, xy_scale] for size in sizes])
    # One-hot factors select the columns: OpenVINO miscomputes Pad nodes in a quantized graph.
    x_columns = x[:, None, None] * torch.tensor([1.0, 0.0, 0.0, 0.0, 0.0, 0.0])
    y_columns = y[:, None, None, None] * torch.tensor([0.0, 1.0, 0.0, 0.0, 0.0, 0.0])
    return (constant_columns + x_columns + y_columns).flatten(0, 2)
