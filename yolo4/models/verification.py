"""Checks that users' components follow their interfaces, before a run relies on them."""

from itertools import pairwise

import torch

from yolo4.errors import UserError
from yolo4.models.backbones.base import Backbone
from yolo4.models.detection_model import DetectionModel
from yolo4.structures.head_outputs import HeadOutputs


def check_backbone(backbone: Backbone, max_stride: int) -> None:
    """Reject strides that the necks cannot fuse, or that do not divide the input size."""
    strides = backbone.strides
    is_pyramid = all(coarse == 2 * fine for fine, coarse in pairwise(strides))
    if not is_pyramid or max_stride % strides[-1]:
        raise UserError(
            f"{type(backbone).__name__}.strides is {strides}; expected each to be twice the "
            f"previous one, up to {max_stride}."
        )


@torch.no_grad()
def check_forward_pass(model: DetectionModel, max_stride: int) -> None:
    """Run `model` on a small batch, and check the shape of each output of its head."""
    head, batch_size = model.head, 2
    width, height = 3 * max_stride, 2 * max_stride
    modes = {module: module.training for module in model.modules()}
    outputs = model.eval()(torch.zeros(batch_size, 3, height, width))
    for module, is_training in modes.items():
        module.training = is_training
    name = type(head).__name__
    if not isinstance(outputs, HeadOutputs):
        raise UserError(f"{name} returns a {type(outputs).__name__}; expected HeadOutputs.")
    prefix = (batch_size, len(head.generate_priors((width, height))))
    expected_shapes = {
        "box_logits": (*prefix, 4),
        "objectness_logits": prefix,
        "class_logits": (*prefix, head.spec.class_count),
        "uncertainty_logits": None if head.spec.uncertainty == "none" else (*prefix, 4),
    }
    for field, tensor in outputs._asdict().items():
        shape = None if tensor is None else tuple(tensor.shape)
        if shape != expected_shapes[field]:
            raise UserError(
                f"{name} returns {field} of shape {shape} for {batch_size} images of "
                f"{width}x{height}; expected {expected_shapes[field]}."
            )
    model.find_output_layers()
