from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import yolo4
from tests.helpers import make_augment_config
from tests.training.helpers import CPU
from yolo4.cli import stylize
from yolo4.config.schema import DataConfig, TrainConfig
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.load import load_dataset
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.data.transforms.style_transfer import (
    compute_channel_stats,
    load_style_generator,
    transfer_color,
)


def make_style_image(seed):
    """Return a sepia image with fine vertical streaks."""
    noise = np.random.default_rng(seed).normal(0, 1, (128, 128))
    streaks = cv2.blur(noise, (1, 9))[..., None] * 50
    shading = cv2.resize(noise[:4, :4], (128, 128), interpolation=cv2.INTER_CUBIC)[..., None] * 25
    return (np.array([170, 130, 90]) + streaks + shading).clip(0, 255).astype(np.uint8)


def compute_median_gradients(images):
    return torch.stack([images.diff(dim=axis).abs().median() for axis in (2, 3)])


@pytest.mark.slow
def test_generator_transfers_color_and_texture_and_preserves_edges_and_labels(synthetic_dataset):
    Path("styles").mkdir()
    for seed in range(3):
        Image.fromarray(make_style_image(seed)).save(f"styles/{seed}.png")
    directory = yolo4.stylize(synthetic_dataset, "styles", steps=300, overrides=["data.size=128"])
    images = ImageCache(load_dataset(synthetic_dataset).get_split("train"), DataConfig(size=128))
    style_generator = load_style_generator(str(directory))
    style = torch.tensor(make_style_image(0)).permute(2, 0, 1)[None] / 255

    def build_inputs(style_fraction):
        config = make_augment_config(style=str(directory), style_share=style_fraction)
        batch = BatchDataset(images, config, TrainConfig(batch=20), 0).build_batch(BatchRequest(0))
        return prepare_inputs(batch, CPU, torch.float32, style_generator)

    def compute_distance(statistic, inputs):
        return (statistic(inputs) - statistic(style)).abs().mean()

    original, expected_targets = build_inputs(0)
    stylized, targets = build_inputs(1)
    torch.testing.assert_close(targets, expected_targets)
    half_stylized, _ = build_inputs(0.5)
    assert 4 <= (half_stylized != original).flatten(1).any(1).sum() <= 16

    color_distance = compute_distance(compute_channel_stats, stylized)
    assert color_distance < compute_distance(compute_channel_stats, original) / 3
    recolored = transfer_color(
        original, compute_channel_stats(original), compute_channel_stats(style)
    )
    texture_distance = compute_distance(compute_median_gradients, stylized)
    assert texture_distance < compute_distance(compute_median_gradients, recolored) / 2
    edges = [functional.avg_pool2d(x, 4).diff(dim=2).flatten() for x in (recolored, stylized)]
    assert torch.corrcoef(torch.stack(edges))[0, 1] > 0.7


def test_stylize_writes_once_and_training_rejects_other_files(synthetic_dataset, capsys):
    styles = synthetic_dataset / "val/images"
    stylize(styles, synthetic_dataset, ["data.size=64"], out=Path("style"), steps=1)
    assert "augment.style=style" in capsys.readouterr().out
    assert Path("style/preview.jpg").is_file()
    with pytest.raises(yolo4.UserError, match="already exists"):
        yolo4.stylize(synthetic_dataset, styles, out="style")
    overrides = ["augment.style=style/preview.jpg", "data.size=64"]
    with pytest.raises(yolo4.UserError, match="not from `yolo4 stylize`"):
        yolo4.train("small", synthetic_dataset, overrides=overrides)
