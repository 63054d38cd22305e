"""`stylize`: trains the style generator against a patch discriminator."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from yolo4.config.schema import Config
from yolo4.data.holdout import ensure_val_split
from yolo4.data.images import is_image, read_image, resize_image
from yolo4.data.load import load_dataset
from yolo4.data.transforms.style_transfer import (
    STYLE_FILE,
    UNSHUFFLE_FACTOR,
    StyleGenerator,
    compute_channel_stats,
    save_style_generator,
    transfer_color,
)
from yolo4.device import choose_device
from yolo4.errors import UserError
from yolo4.file_io import StrPath, lock_outputs, resolve_output_directory
from yolo4.inference.sources import list_media
from yolo4.log import log_info

PREVIEW_FILE = "preview.jpg"
MAX_IMAGE_COUNT = 256  # of the content images, and of the style images
PATCH_SIZE, BATCH_SIZE = 48, 16
LR, ADAM_BETAS = 1e-3, (0.5, 0.99)
CONTENT_WEIGHT, TEXTURE_WEIGHT = 8.0, 4.0


class PatchSampler:
    """Samples random patches from images at the training size."""

    def __init__(self, paths: list[Path], shape: tuple[int, int], device: torch.device):
        indices = np.random.default_rng(0).permutation(len(paths))[:MAX_IMAGE_COUNT]
        self.images = []
        for index in indices:
            pixels = resize_image(read_image(paths[index]), shape, "letterbox")
            padding = [
                (0, max(PATCH_SIZE - side, -side % UNSHUFFLE_FACTOR)) for side in pixels.shape[:2]
            ]
            padded = torch.from_numpy(np.pad(pixels, [*padding, (0, 0)], "symmetric"))
            self.images.append(padded.permute(2, 0, 1).to(device))
        self.palettes = torch.cat(
            [compute_channel_stats(image[None] / 255) for image in self.images]
        )

    def sample_patches(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return [BATCH_SIZE, 3, PATCH_SIZE, PATCH_SIZE] in 0..1, and their image indices."""
        indices = rng.integers(len(self.images), size=BATCH_SIZE).tolist()
        patches = []
        for index in indices:
            y, x = (rng.integers(side - PATCH_SIZE + 1) for side in self.images[index].shape[1:])
            patches.append(self.images[index][:, y : y + PATCH_SIZE, x : x + PATCH_SIZE])
        return torch.stack(patches) / 255, torch.tensor(indices, device=self.palettes.device)


class PatchDiscriminator(nn.Module):
    """Classifies the fine texture of patches. A high-pass filter hides shapes from it."""

    def __init__(self, style_count: int):
        super().__init__()
        norm = nn.utils.parametrizations.spectral_norm
        self.first, self.second = norm(nn.Conv2d(3, 32, 5, 3)), norm(nn.Conv2d(32, 48, 3, 2))
        self.classifier = nn.Linear(48, 1)
        self.style_embedding = nn.Embedding.from_pretrained(
            torch.zeros(style_count, 48), freeze=False
        )

    def forward(self, patches: Tensor, styles: Tensor) -> tuple[Tensor, Tensor]:
        """Return each patch's realness for its style, and the mean response of each filter."""
        edges = self.first(8 * (patches - _blur_patches(patches))).abs()
        features = functional.leaky_relu(self.second(edges), 0.2).mean((2, 3))
        style_scores = (self.style_embedding(styles) * features).sum(1)
        return self.classifier(features)[:, 0] + style_scores, edges.mean((2, 3))


def _blur_patches(images: Tensor) -> Tensor:
    """Return the mean of 7 × 7 pixels around each, as two products with a band matrix."""
    cells = torch.arange(PATCH_SIZE, device=images.device)
    band = functional.normalize(((cells[:, None] - cells).abs() <= 3).float(), p=1)
    return band @ images @ band.T


def train_style_generator(
    data: StrPath, styles: StrPath, out: StrPath, steps: int, config: Config
) -> Path:
    """Write a generator and its preview to the directory `out`, and return that directory."""
    if steps < 1:
        raise UserError(f"--steps is {steps}; expected an integer >= 1.")
    device = choose_device(config.device)
    style_paths = list(filter(is_image, list_media(styles)))
    if not style_paths:
        raise UserError(f"{styles}: no images found.")
    dataset = ensure_val_split(load_dataset(data), config.data)
    protected_directories = dataset.directories | {Path(styles)}
    output_directory = resolve_output_directory(
        out, [STYLE_FILE, PREVIEW_FILE], protected_directories
    )
    content_sampler = PatchSampler(
        [image.path for image in dataset.get_split("train").images], config.data.input_size, device
    )
    style_sampler = PatchSampler(style_paths, config.data.input_size, device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(config.seed)
        style_generator = _train_generator(
            content_sampler, style_sampler, steps, np.random.default_rng(config.seed)
        )
        with lock_outputs(output_directory, [STYLE_FILE, PREVIEW_FILE]):
            save_style_generator(style_generator, output_directory / STYLE_FILE)
            preview_path = output_directory / PREVIEW_FILE
            _save_preview(style_generator, content_sampler, style_sampler, preview_path)
    log_info(f"Look at {preview_path}, then train with augment.style={output_directory}")
    return output_directory


def _train_generator(
    content_sampler: PatchSampler, style_sampler: PatchSampler, steps: int, rng: np.random.Generator
) -> StyleGenerator:
    """Train a least-squares GAN (Mao et al. 2017), with a content loss on the blurred image."""
    device = content_sampler.palettes.device
    style_generator = StyleGenerator(style_sampler.palettes).to(device)
    discriminator = PatchDiscriminator(len(style_sampler.images)).to(device)
    generator_optimizer = torch.optim.Adam(style_generator.parameters(), LR, ADAM_BETAS)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), LR, ADAM_BETAS)
    for step in range(steps):
        for optimizer in (generator_optimizer, discriminator_optimizer):
            optimizer.param_groups[0]["lr"] = LR * min(1, 2 - 2 * step / steps)
        content, sources = content_sampler.sample_patches(rng)
        real, styles = style_sampler.sample_patches(rng)
        recolored = transfer_color(
            content, content_sampler.palettes[sources], style_sampler.palettes[styles]
        )
        fake = style_generator.add_texture(recolored, styles, None)

        real_scores, texture = discriminator(real, styles)
        fake_scores, _ = discriminator(fake.detach(), styles)
        discriminator_loss = (real_scores - 1).square().mean() + fake_scores.square().mean()
        _step_optimizer(discriminator_optimizer, discriminator_loss)

        fake_scores, fake_texture = discriminator(fake, styles)
        # Feature matching stabilizes a GAN this small (Salimans et al. 2016).
        texture_loss = (fake_texture - texture.detach()).abs().mean()
        generator_loss = (fake_scores - 1).square().mean() + TEXTURE_WEIGHT * texture_loss
        content_loss = _blur_patches(fake - recolored.clamp(0, 1)).abs().mean()
        _step_optimizer(generator_optimizer, generator_loss + CONTENT_WEIGHT * content_loss)
        if (step + 1) % max(1, steps // 10) == 0:
            log_info(
                f"step {step + 1}  discriminator {discriminator_loss.item():.3f}  "
                f"generator {generator_loss.item():.3f}  content {content_loss.item():.3f}"
            )
    return style_generator


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


@torch.no_grad()
def _save_preview(
    style_generator: StyleGenerator,
    content_sampler: PatchSampler,
    style_sampler: PatchSampler,
    path: Path,
) -> None:
    """Save rows of an image, a style and the result."""
    rows = []
    for index, image in enumerate(content_sampler.images[:4]):
        style = index % len(style_sampler.images)
        result = (
            style_generator(image[None] / 255, torch.tensor([style], device=image.device))[0] * 255
        )
        rows.append([image, style_sampler.images[style], result.round().byte()])
    height, width = (max(image.shape[axis] for row in rows for image in row) for axis in (1, 2))
    sheet = Image.new("RGB", (3 * width, len(rows) * height), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet.paste(
                Image.fromarray(image.permute(1, 2, 0).cpu().numpy()), (x * width, y * height)
            )
    sheet.save(path, quality=90)
