"""Turns a loader's batch into the typed inputs of forward passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.data.transforms.style_transfer import StyleGenerator
from yolo4.device import enable_autocast
from yolo4.losses.distillation import DistillationTargets
from yolo4.structures.batch import Batch
from yolo4.structures.targets import Targets
from yolo4.training.self_adversarial import perturb_images
from yolo4.training.teacher import Teacher


class MicroBatch(NamedTuple):
    images: Tensor  # [B, 3, H, W] in 0..1
    targets: Targets
    distillation_targets: DistillationTargets | None


@dataclass(frozen=True)
class Preprocessor:
    """The work on the device that precedes a forward pass, and that no CUDA graph captures."""

    device: torch.device
    dtype: torch.dtype
    adversarial_model: nn.Module  # in evaluation mode
    style_generator: StyleGenerator | None = None
    teacher: Teacher | None = None

    def iterate_micro_batches(
        self, batch: Batch, count: int, adversarial_step_size: float, pad_targets: bool
    ) -> Iterator[MicroBatch]:
        """Split `batch` into at most `count`. `pad_targets` limits the distinct shapes."""
        all_images, all_targets = prepare_inputs(
            batch, self.device, self.dtype, self.style_generator
        )
        if pad_targets:
            all_targets = all_targets.pad_to_power_of_two()
        target_chunks = map(Targets, *(tensor.chunk(count) for tensor in all_targets))
        for images, targets in zip(all_images.chunk(count), target_chunks, strict=True):
            distillation_targets = self.teacher.predict_targets(images) if self.teacher else None
            if adversarial_step_size:
                with enable_autocast(self.device, self.dtype):
                    images = perturb_images(self.adversarial_model, images, adversarial_step_size)
            yield MicroBatch(images, targets, distillation_targets)
