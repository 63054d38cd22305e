"""The interface of detection heads. Only a head knows the layout and encoding of its outputs."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from yolo4.models.heads.box_coder import BoxCoder
from yolo4.models.heads.prior_grid import PriorGrid, generate_level_priors

OBJECTNESS_PRIOR = 0.005  # the initial probability, since nearly every prior is background
Anchors = Sequence[Sequence[Sequence[float]]]  # [level][anchor][width, height] in input pixels


class HeadSpec(NamedTuple):
    """The arguments of a head. Each sequence has one entry for each level, finest first."""

    in_channels: Sequence[int]
    hidden_channels: Sequence[int]  # 0 for no hidden layer
    strides: Sequence[int]
    xy_scales: Sequence[float]
    class_count: int
    anchors: Anchors | None = None  # None for an anchor-free head
    attention: str = "none"
    activation: str = "silu"
    size_decoding: str = "exp"
    uncertainty: str = "none"
    center_decoding: str = "sigmoid"
    use_depthwise: bool = False


class AssignmentCandidates(NamedTuple):
    """The priors that an assigner may select for each of M targets: P in each of C locations."""

    indices: Tensor  # [B, M, C, P] into the N priors; location 0 contains the target's center
    valid_mask: Tensor  # [B, M, C, P]
    prior_sizes: Tensor  # [P, 2] in input pixels


class DetectionHead(nn.Module):
    """Maps the neck's list of feature maps to `HeadOutputs`.

    A subclass implements `forward` and `get_output_layers`. It is anchor-free by default: each cell
    has one prior, whose size is the stride.

    Attributes:
        uses_anchors: If True, the head takes `spec.anchors` as its priors' sizes, if there are any.
        box_coder: Decodes the outputs. A subclass may replace it.
    """

    uses_anchors: ClassVar[bool] = False

    def __init__(self, spec: HeadSpec):
        super().__init__()
        self.spec = spec
        self.prior_sizes = spec.anchors or [[(stride, stride)] for stride in spec.strides]
        self.box_coder = BoxCoder(spec.size_decoding, spec.uncertainty, spec.center_decoding)

    def get_output_layers(self) -> list[nn.Conv2d]:
        """Return the convolutions that produce logits.

        They get no weight decay, Muon update, DropConnect or INT8 quantization.
        """
        raise NotImplementedError

    def generate_priors(self, input_size: tuple[int, int]) -> Tensor:
        """Return the [N, 6] table of priors on the CPU, for an input of (width, height)."""
        levels = zip(self.spec.strides, self.prior_sizes, self.spec.xy_scales, strict=True)
        return torch.cat([generate_level_priors(input_size, *level) for level in levels])

    def build_grid(self, input_size: tuple[int, int], device: torch.device) -> PriorGrid:
        """Return the priors for an input of (width, height), on `device`."""
        width, height = input_size
        shapes = torch.tensor([(width // stride, height // stride) for stride in self.spec.strides])
        prior_counts = shapes.prod(1) * len(self.prior_sizes[0])
        return PriorGrid(
            strides=torch.tensor(self.spec.strides, dtype=torch.float32, device=device),
            shapes=shapes.to(device),
            offsets=(prior_counts.cumsum(0) - prior_counts).to(device),
            xy_scales=torch.tensor(self.spec.xy_scales, dtype=torch.float32, device=device),
            prior_sizes=torch.tensor(self.prior_sizes, dtype=torch.float32, device=device),
            table=self.generate_priors(input_size).to(device),
            box_coder=self.box_coder,
        )

    def find_candidates(self, target_boxes: Tensor, grid: PriorGrid) -> AssignmentCandidates:
        """Return the priors of every level in the cells nearest to each target's center.

        The cost therefore grows with the number of [B, M, 4] `target_boxes`, not with the image.
        The first four locations are the center's cell, and its nearest horizontal, vertical and
        diagonal neighbors. A prior is valid if its range of centers contains the target's. Linear
        center decoding has no such limit, and takes all 3 × 3 cells.
        """
        centers = (target_boxes[..., :2] + target_boxes[..., 2:]) / 2
        positions = centers[:, :, None, None] / grid.strides[:, None]  # [B, M, 1, L, 2] in cells
        center_cells = positions.floor().clamp(min=0).minimum(grid.shapes - 1)
        is_linear = grid.box_coder.center_decoding == "linear"
        steps = _generate_neighbor_steps(9 if is_linear else 4, centers.device)[:, None]
        directions = torch.where(positions - center_cells < 0.5, -1, 1)
        unclipped_cells = center_cells + steps * directions
        cells = unclipped_cells.clamp(min=0).minimum(grid.shapes - 1)
        valid_mask = (cells == unclipped_cells).all(-1)
        if not is_linear:
            is_in_range = (positions - cells - 0.5).abs() <= grid.xy_scales[:, None] / 2
            valid_mask = valid_mask & is_in_range.all(-1)

        priors_per_cell = grid.prior_sizes.shape[1]
        columns, rows = cells.long().unbind(-1)
        first_indices = grid.offsets + (rows * grid.shapes[:, 0] + columns) * priors_per_cell
        indices = first_indices[..., None] + torch.arange(priors_per_cell, device=centers.device)
        return AssignmentCandidates(
            indices.flatten(3),
            valid_mask[..., None].expand_as(indices).flatten(3),
            grid.prior_sizes.flatten(0, 1),
        )

    def copy_output_channels(
        self,
        layer: nn.Conv2d,
        target: Tensor,
        source: Tensor,
        source_head: "DetectionHead",
        class_mapping: Mapping[int, int],
    ) -> bool:
        """Initialize `target`, the weight or bias of output `layer`, from a pretrained head's.

        By default, it is copied if the two heads have the same type and classes.

        Args:
            class_mapping: From this head's class indices to those of `source_head`.

        Returns:
            Whether `target` was written.
        """
        class_indices = range(self.spec.class_count)
        has_same_classes = all(class_mapping.get(index) == index for index in class_indices)
        if type(source_head) is type(self) and has_same_classes and source.shape == target.shape:
            target.copy_(source)
            return True
        return False


def _generate_neighbor_steps(count: int, device: torch.device) -> Tensor:
    """Return the first `count` [x, y] steps to 3 × 3 cells. 1 is toward the nearer neighbor.

    They are computed on `device`, since a CUDA graph cannot capture a copy from the host.
    """
    indices = torch.arange(9, device=device)
    steps = (torch.stack([indices % 3, indices // 3], -1) + 1) % 3 - 1  # 0, 1, −1 on each axis
    return torch.cat([steps[:2], steps[3:5], steps[2:3], steps[5:]])[:count]
