"""The transforms that run on the training device: color jitter, style transfer and noise."""

import torch
from torch import Tensor

from yolo4.data.transforms.color import add_noise, apply_color_jitter
from yolo4.data.transforms.style_transfer import StyleGenerator
from yolo4.structures.batch import Batch
from yolo4.structures.targets import Targets


def prepare_inputs(
    batch: Batch,
    device: torch.device,
    dtype: torch.dtype,
    style_generator: StyleGenerator | None = None,
) -> tuple[Tensor, Targets]:
    """Return the [B, 3, H, W] images of `batch` in 0..1, and its targets, both on `device`."""

    def upload(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    images = apply_color_jitter(upload(batch.pixels), upload(batch.color_matrices), dtype)
    if style_generator is not None and len(batch.stylized_indices):
        indices = upload(batch.stylized_indices)
        style_indices = (upload(batch.styles) * len(style_generator.palettes)).long()
        generator = torch.Generator(device).manual_seed(batch.seed + 1)
        stylized = style_generator(images[indices].float(), style_indices, generator)
        images[indices] = stylized.to(dtype)
    if batch.has_noise:
        images = add_noise(images, upload(batch.noise_std), batch.seed)
    return images, Targets(*map(upload, batch.targets))
