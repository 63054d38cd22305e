"""Color jitter: sampled on the host as one affine matrix per sample, and applied on the device."""

import numpy as np
import torch
from torch import Tensor

from yolo4.config.schema import AugmentConfig
from yolo4.data.transforms.rng import PerSampleRng

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)
# A product with a 3 × 3 matrix underuses the vector units, so pixels are processed in groups.
_PIXELS_PER_GROUP = 8


def sample_color_jitter(config: AugmentConfig, rng: PerSampleRng) -> tuple[np.ndarray, np.ndarray]:
    """Return [B, 3, 4] affine matrices from uint8 RGB to RGB in 0..1, and the [B] noise std.

    In YIQ, hue rotates the two chroma axes and saturation scales them.
    """
    brightness = 1 + rng.symmetric_uniform(config.brightness)
    contrast = 1 + rng.symmetric_uniform(config.contrast)
    saturation = 1 + rng.symmetric_uniform(config.saturation)
    chroma_factor = saturation * np.exp(2j * np.pi * rng.symmetric_uniform(config.hue))
    batch_size = len(chroma_factor)
    yiq_matrices = np.zeros((batch_size, 3, 3))
    yiq_matrices[:, 0, 0] = 1
    yiq_matrices[:, 1, 1] = yiq_matrices[:, 2, 2] = chroma_factor.real
    yiq_matrices[:, 1, 2] = -chroma_factor.imag
    yiq_matrices[:, 2, 1] = chroma_factor.imag
    scale = (brightness * contrast / 255)[:, None, None]
    color_matrices = np.empty((batch_size, 3, 4), np.float32)
    color_matrices[..., :3] = _YIQ_TO_RGB @ yiq_matrices @ _RGB_TO_YIQ * scale
    color_matrices[..., 3] = (brightness * (1 - contrast) / 2)[:, None]
    return color_matrices, rng.uniform(high=config.noise).astype(np.float32)


def apply_color_jitter(
    images: Tensor, color_matrices: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Map [B, H, W, 3] uint8 by [B, 3, 4] matrices to channels-last [B, 3, H, W] in 0..1."""
    identity = torch.eye(_PIXELS_PER_GROUP, device=color_matrices.device)[None]
    weights = torch.kron(identity, color_matrices[..., :3].mT.contiguous()).to(dtype)
    biases = color_matrices[:, None, :, 3].repeat(1, 1, _PIXELS_PER_GROUP).to(dtype)
    groups = images.view(len(images), -1, 3 * _PIXELS_PER_GROUP)
    output = torch.empty_like(groups, dtype=dtype)
    chunk_size = 1 if images.is_cpu else len(images)  # one image stays in the CPU's cache
    chunks = (tensor.split(chunk_size) for tensor in (biases, groups, weights, output))
    for bias, source, weight, destination in zip(*chunks, strict=True):
        torch.baddbmm(bias, source.to(dtype), weight, out=destination).clamp_(0, 1)
    return output.view(images.shape).permute(0, 3, 1, 2)


def add_noise(images: Tensor, std: Tensor, seed: int) -> Tensor:
    """Add Gaussian noise with the [B] `std` in place to `images`, [B, 3, H, W] in 0..1."""
    generator = torch.Generator(images.device).manual_seed(seed)
    # The CPU's vectorized sampler handles only contiguous tensors.
    noise = images.new_empty(images.numel()).normal_(generator=generator)
    noise = noise.as_strided(images.shape, images.stride())
    return images.addcmul_(noise, std[:, None, None, None].to(images.dtype)).clamp_(0, 1)
