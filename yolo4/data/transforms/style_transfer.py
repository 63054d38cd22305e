"""The style transfer generator for training images, and its file format."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from yolo4.errors import UserError
from yolo4.file_io import check_format_version, write_atomically

FORMAT_VERSION = 1
STYLE_FILE = "style.safetensors"
UNSHUFFLE_FACTOR = 4  # the factor of the generator's pixel unshuffle
HIDDEN_CHANNELS = 48
STYLE_LR_MULTIPLIER = 10  # each style's embedding is trained on only a fraction of the samples
MAX_TEXTURE_AMPLITUDE = 0.5  # as a fraction of the pixel range


def compute_channel_stats(images: Tensor) -> Tensor:
    """Return [B, 6, 1, 1] for [B, 3, H, W] `images`: the channel means, then their std."""
    mean = images.mean((2, 3), keepdim=True)
    variance = (images - mean).square().mean((2, 3), keepdim=True)
    return torch.cat([mean, (variance + 1e-4).sqrt()], 1)


def transfer_color(images: Tensor, source_stats: Tensor, target_stats: Tensor) -> Tensor:
    """Map [B, 3, H, W] `images` between two results of `compute_channel_stats`."""
    source_mean, source_std = source_stats.chunk(2, 1)
    target_mean, target_std = target_stats.chunk(2, 1)
    return (images - source_mean) * (target_std / source_std) + target_mean


class StyleGenerator(nn.Module):
    """Transfers the colors of one style image to an image, and adds a learned texture.

    No pixel moves, so the boxes remain valid. The attribute names are keys of stored files.
    """

    palettes: Tensor  # [style_count, 6, 1, 1] channel statistics of the style images

    def __init__(self, palettes: Tensor):
        super().__init__()
        self.register_buffer("palettes", palettes)
        self.read = nn.Conv2d(
            4 * UNSHUFFLE_FACTOR**2, HIDDEN_CHANNELS, 3, padding="same"
        )  # RGB and noise
        self.mix = nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 1)
        self.write = nn.Conv2d(
            HIDDEN_CHANNELS, 3 * UNSHUFFLE_FACTOR**2, 3, padding="same", bias=False
        )
        self.gains = nn.Embedding.from_pretrained(
            torch.zeros(len(palettes), HIDDEN_CHANNELS), freeze=False
        )

    def add_texture(
        self, images: Tensor, style_indices: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Add each style's texture to [B, 3, H, W] `images` that already have its colors."""
        noise = torch.empty_like(images[:, :1]).normal_(generator=generator)
        x = self.read(
            functional.pixel_unshuffle(torch.cat([2 * images - 1, noise], 1), UNSHUFFLE_FACTOR)
        )
        x = x + self.mix(functional.leaky_relu(x, 0.2))
        x = self.write(x * (1 + STYLE_LR_MULTIPLIER * self.gains(style_indices)[..., None, None]))
        texture = MAX_TEXTURE_AMPLITUDE * functional.pixel_shuffle(x, UNSHUFFLE_FACTOR).tanh()
        return (images + texture).clamp(0, 1)

    def forward(
        self, images: Tensor, style_indices: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        """Stylize `images`, [B, 3, H, W] in 0..1, with the [B] `style_indices`."""
        target_stats = self.palettes[style_indices]
        recolored = transfer_color(images, compute_channel_stats(images), target_stats)
        return self.add_texture(recolored, style_indices, generator)


def save_style_generator(style_generator: StyleGenerator, path: Path) -> None:
    """Write `style_generator` to `path` atomically, as safetensors."""
    tensors = {
        name: tensor.cpu().contiguous() for name, tensor in style_generator.state_dict().items()
    }
    write_atomically(path, save(tensors, {"yolo4_style_format": str(FORMAT_VERSION)}))


def load_style_generator(source: str) -> StyleGenerator:
    """Load a frozen generator from the output directory of `yolo4 stylize`, or from its file.

    Raises:
        UserError: If the file is missing or has another format.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        path /= STYLE_FILE
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format_version(path, metadata["yolo4_style_format"], FORMAT_VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        style_generator = StyleGenerator(tensors["palettes"])
        style_generator.load_state_dict(tensors)
    except (OSError, SafetensorError, KeyError, RuntimeError):
        raise UserError(f"augment.style: {path} is missing, or not from `yolo4 stylize`.") from None
    return style_generator.eval().requires_grad_(False)
