"""The labels of a batch, as the loader gives them to the loss."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

MIN_PADDED_ROWS = 32


class Targets(NamedTuple):
    """Padded to the fullest image of the batch, never cut."""

    boxes: Tensor  # [B, M, 4] xyxy in input pixels
    labels: Tensor  # [B, M]
    weights: Tensor  # [B, M] how much of the object shows; 0 marks padding
    crowds: Tensor  # [B, C, 4] regions that are neither object nor background; C may be 0

    def pad_to_power_of_two(self, min_rows: int = MIN_PADDED_ROWS) -> "Targets":
        """Return a copy with more padding rows, so that batches have only a few distinct shapes."""

        def pad_rows(table: Tensor) -> Tensor:
            row_count = table.shape[1]
            padding = max(min_rows, 1 << (row_count - 1).bit_length()) - row_count
            return pad(table, (0, 0) * (table.ndim - 2) + (0, padding)) if row_count else table

        return Targets(*map(pad_rows, self))
