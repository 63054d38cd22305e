"""Builds the loss of a `loss` config."""

from collections.abc import Callable

import torch

from yolo4.config.components import import_callable, list_import_paths, report_component_errors
from yolo4.config.field_types import is_import_path
from yolo4.config.schema import AssignConfig, LossConfig
from yolo4.losses.assigners import Assigner, DynamicAssigner, ShapeAssigner
from yolo4.losses.box_loss import BOX_LOSSES, BoxLossFunction, UserBoxLoss
from yolo4.losses.detection_loss import DetectionLoss
from yolo4.models.heads.base import DetectionHead
from yolo4.structures.head_outputs import HeadOutputs
from yolo4.structures.targets import Targets

ASSIGNERS: dict[str, Callable[[AssignConfig], Assigner]] = {
    "dynamic": lambda config: DynamicAssigner(config.top_k),
    "best_anchor": lambda config: ShapeAssigner(),
    "iou_threshold": lambda config: ShapeAssigner(iou_threshold=config.iou_threshold),
    "size_ratio": lambda config: ShapeAssigner(location_count=3, max_ratio=config.max_ratio),
}
DARKNET_ASSIGNERS = ("best_anchor", "iou_threshold")  # the ones that use loss.assign.ignore_iou


def build_loss(config: LossConfig, head: DetectionHead) -> DetectionLoss:
    """Return the loss for the outputs of `head`.

    Raises:
        UserError: If a user's box loss or assigner fails on an example.
    """
    components = list_import_paths(config, "loss.")
    ignore_iou = config.assign.ignore_iou if config.assign.kind in DARKNET_ASSIGNERS else None
    with report_component_errors(components):
        assigner, box_loss = _build_assigner(config.assign), _build_box_loss(config.box)
        loss = DetectionLoss(head, assigner, box_loss, ignore_iou, config)
        if components:
            _run_example(loss)
    return loss


def _build_assigner(config: AssignConfig) -> Assigner:
    if is_import_path(config.kind):
        return import_callable(config.kind)
    return ASSIGNERS[config.kind](config)


def _build_box_loss(name: str) -> BoxLossFunction:
    return UserBoxLoss(import_callable(name)) if is_import_path(name) else BOX_LOSSES[name]


def _run_example(loss: DetectionLoss) -> None:
    spec = loss.head.spec
    side = 2 * max(spec.strides)
    grid = loss.head.build_grid((side, side), torch.device("cpu"))
    zeros = torch.zeros(1, len(grid.table), 4 + spec.class_count)
    boxes = torch.tensor([[[0.1, 0.2, 0.7, 0.6], [0.0, 0.0, 0.0, 0.0]]]) * side
    labels, weights = torch.zeros(1, 2, dtype=torch.long), torch.tensor([[1.0, 0.0]])
    outputs = HeadOutputs(zeros[..., :4], zeros[..., 0], zeros[..., 4:])
    loss(outputs, Targets(boxes, labels, weights, crowds=boxes[:, :0]), grid)
