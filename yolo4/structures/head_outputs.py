"""What a detection head returns, before and after decoding."""

from typing import NamedTuple

from torch import Tensor


class HeadOutputs(NamedTuple):
    """The raw outputs for the N priors of each image, in the order of the head's `PriorGrid`."""

    box_logits: Tensor  # [B, N, 4], in the encoding of the head's `BoxCoder`
    objectness_logits: Tensor  # [B, N]
    class_logits: Tensor  # [B, N, classes]
    uncertainty_logits: Tensor | None = None  # [B, N, 4], with model.head.uncertainty


class Predictions(NamedTuple):
    """Decoded outputs. The field names are also the output names of exported models."""

    boxes: Tensor  # [..., 4] xyxy in input pixels
    scores: Tensor  # [..., classes]
    variances: Tensor | None = None  # [..., 4] of x1, y1, x2 and y2, in pixels²
