"""Heads, logits and targets for the loss tests."""

import torch

from tests.helpers import ANCHORS, make_random_boxes, make_targets
from yolo4.config.schema import LossConfig
from yolo4.losses.factory import build_loss
from yolo4.models import CoupledHead, HeadSpec

SIDE, STRIDES = 128, (8, 16, 32)


def build_head(class_count=3, xy_scale=2.0, uncertainty="none"):
    """Return a head, and its grid for a SIDE x SIDE input."""
    spec = HeadSpec(
        [16] * 3, [0] * 3, STRIDES, [xy_scale] * 3, class_count, ANCHORS, uncertainty=uncertainty
    )
    head = CoupledHead(spec)
    return head, head.build_grid((SIDE, SIDE), torch.device("cpu"))


HEAD, GRID = build_head()


def make_example():
    """Return [2, N, 8] logits for HEAD, and targets with padding and a crowd region."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, len(GRID.table), 8, generator=generator) / 2
    weights = torch.tensor([[1, 0.4, 1, 0], [1, 1, 0, 0]])
    boxes = make_random_boxes(generator, 2, 4) * (weights > 0)[..., None]
    crowds = torch.tensor([[[0.0, 0, 40, 30]], [[0, 0, 0, 0]]])
    labels = torch.randint(3, (2, 4), generator=generator)
    return logits.requires_grad_(), make_targets(boxes, labels, weights, crowds)


def compute_loss(logits, targets, head=HEAD, grid=GRID, **settings):
    """Return the sums and the normalizer, as a training step computes them."""
    return build_loss(LossConfig(**settings), head)(head.split_logits(logits), targets, grid)


def assign_targets(logits, targets, head=HEAD, grid=GRID, **settings):
    loss = build_loss(LossConfig(assign=settings), head)
    return loss.assign_targets(head.split_logits(logits), targets, grid)
