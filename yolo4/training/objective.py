"""The forward pass and the loss of one micro-batch."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from yolo4.device import enable_autocast
from yolo4.losses.detection_loss import DetectionLoss
from yolo4.losses.distillation import compute_distillation_loss
from yolo4.structures.head_outputs import HeadOutputs
from yolo4.training.micro_batches import MicroBatch
from yolo4.training.regularization import RegularizedModel


class Objective:
    def __init__(self, model: RegularizedModel, loss: DetectionLoss, dtype: torch.dtype):
        self.model = model
        self.loss = loss
        self.dtype = dtype
        self._get_grid = cache(model.network.head.build_grid)
        self._forward: Callable[[Tensor], HeadOutputs] = model
        self._compute_loss_sums = loss.__call__
        self._is_compiled = False

    def compile(self) -> None:
        """Compile two graphs: the model's shapes are static, while the number of targets varies."""
        options: dict = {"fallback_random": True}  # dropout then draws what it draws eagerly
        self._forward = torch.compile(self.model, fullgraph=True, options=options)
        self._compute_loss_sums = torch.compile(self.loss.__call__, fullgraph=True)
        self._is_compiled = True

    def __call__(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the unnormalized terms of LOSS_NAMES, and their normalizer."""
        images, targets = batch.images, batch.targets
        grid = self._get_grid((images.shape[3], images.shape[2]), images.device)
        if self._is_compiled:
            for tensor in targets:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        with enable_autocast(images.device, self.dtype):
            outputs = self._forward(images)
        sums, normalizer = self._compute_loss_sums(outputs, targets, grid)
        if batch.distillation_targets is not None:
            means = compute_distillation_loss(outputs, batch.distillation_targets, grid, self.loss)
            sums = sums + means * normalizer.clamp(min=len(images))
        return sums, normalizer
