"""Decodes a head's outputs to boxes, scores and variances."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from yolo4.structures.head_outputs import HeadOutputs, Predictions

MAX_LOG_SIZE = 8.0  # keeps exp() finite; it is 3,000 times the prior's size
MAX_LOG_VARIANCE = 10.0
KL_UNIT = 0.1  # of a box's side: in these units, a log variance of 0 is a good initial value
MIN_STD = 0.01  # of Gaussian YOLO, in cells and in log size
MIN_VARIANCE = 1e-6  # pixels²


class Priors(NamedTuple):
    """Reference boxes. A prior is one anchor in one cell, or the cell itself without anchors."""

    centers: Tensor  # [..., 2] of the cell, in input pixels
    sizes: Tensor  # [..., 2] in input pixels
    strides: Tensor  # [..., 1]
    xy_scales: Tensor  # [..., 1] the range of a predicted center, in cells

    @classmethod
    def from_table(cls, table: Tensor) -> "Priors":
        """Return views of a [..., 6] table, whose columns are the fields in order."""
        return cls(*table.split([2, 2, 1, 1], dim=-1))


@dataclass(frozen=True)
class BoxCoder:
    """YOLO's encoding: the center's offset in its cell, and the size relative to the prior's.

    A head with another encoding overrides `decode_boxes`. In each method, `priors` broadcast
    against the outputs.
    """

    size_decoding: str = "exp"  # or "squared"
    uncertainty: str = "none"  # or "kl" or "gaussian"
    center_decoding: str = "sigmoid"  # or "linear"

    def decode_boxes(self, box_logits: Tensor, priors: Priors) -> Tensor:
        """Return [..., 4] float32 xyxy boxes in input pixels."""
        xy, wh = box_logits.float().chunk(2, dim=-1)
        if self.center_decoding == "linear":  # `xy` is measured from the cell's top left corner
            centers = priors.centers + (xy - 0.5) * priors.strides
        else:
            centers = priors.centers + (xy.sigmoid() - 0.5) * (priors.strides * priors.xy_scales)
        if self.size_decoding == "squared":
            half_sizes = 2 * priors.sizes * wh.sigmoid().square()
        else:
            half_sizes = 0.5 * priors.sizes * wh.clamp(max=MAX_LOG_SIZE).exp()
        return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)

    def decode_uncertainty(self, uncertainty_logits: Tensor) -> Tensor:
        """Return each edge's log variance (kl), or the std of center and log size (gaussian)."""
        if self.uncertainty == "kl":
            return uncertainty_logits.float().clamp(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE)
        return uncertainty_logits.float().sigmoid().clamp(min=MIN_STD)

    def decode(self, outputs: HeadOutputs, priors: Priors) -> Predictions:
        """Return predictions, whose scores are objectness × class probability."""
        boxes = self.decode_boxes(outputs.box_logits, priors)
        confidence = outputs.objectness_logits.float().sigmoid()[..., None]
        class_probabilities = outputs.class_logits.float().sigmoid()
        if outputs.uncertainty_logits is None:
            return Predictions(boxes, confidence * class_probabilities)
        uncertainty = self.decode_uncertainty(outputs.uncertainty_logits)
        sizes = boxes[..., 2:] - boxes[..., :2]
        if self.uncertainty == "kl":
            variances = uncertainty.exp() * (KL_UNIT * torch.cat([sizes, sizes], -1)).square()
        else:
            confidence = confidence * (1 - uncertainty.mean(-1, keepdim=True))
            center_std = uncertainty[..., :2] * priors.strides
            half_size_std = uncertainty[..., 2:] * sizes / 2
            edge_variances = center_std.square() + half_size_std.square()
            variances = torch.cat([edge_variances, edge_variances], -1)
        scores = confidence * class_probabilities
        return Predictions(boxes, scores, variances.clamp(min=MIN_VARIANCE))
