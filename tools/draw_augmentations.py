"""Draws docs/augmentations.jpg: the same sample under each single augmentation.

Usage: python tools/draw_augmentations.py STYLE_IMAGES
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

import yolo4
from yolo4.config.schema import AugmentConfig, DataConfig, TrainConfig
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.load import load_dataset
from yolo4.data.synthetic import CLASSES, generate_shapes
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.data.transforms.style_transfer import load_style_generator
from yolo4.reports.plots import draw_samples

OUTPUT_PATH = Path(__file__).parents[1] / "docs/augmentations.jpg"
IMAGE_SIZE = 160
CAPTION_HEIGHT = 20
MARGIN = 6
COLUMN_COUNT = 6
SEED = 5
AUGMENTATION_VALUES: dict[str, object] = {
    "brightness": 0.9,
    "contrast": 0.9,
    "hue": 0.5,
    "saturation": 1,
    "noise": 0.3,
    "blur": 1,
    "scale": 1,
    "translate": 0.3,
    "crop": 0.35,
    "flip": 1,
    "flip_vertical": 1,
    "rotate": 45,
    "cutout": 1,
    "erase": 1,
    "hide_and_seek": 1,
    "gridmask": 1,
    "mixup": 1,
    "cutmix": 1,
    "mosaic": 1,
    "albumentations": [{"Perspective": {"p": 1, "scale": [0.15, 0.2]}}],
}


def draw_augmented_sample(image_cache: ImageCache, settings: dict[str, Any]) -> Image.Image:
    """Draw the first sample and its boxes, with only the augmentations in `settings`."""
    base_settings = dict(AugmentConfig().disable_all()) | {"min_visible": 0.25}
    config = AugmentConfig.model_validate(base_settings | settings)
    dataset = BatchDataset(image_cache, config, TrainConfig(batch=1), SEED)
    batch = dataset.build_batch(BatchRequest(0))
    style_generator = load_style_generator(config.style) if config.style else None
    images, targets = prepare_inputs(batch, torch.device("cpu"), torch.float32, style_generator)
    return next(draw_samples(images, targets, list(CLASSES)))


def main(style_images: str, temporary_directory: Path) -> None:
    data = generate_shapes(temporary_directory / "data", 40)
    style_path = yolo4.stylize(
        data, style_images, out=temporary_directory / "style", overrides={"data.size": IMAGE_SIZE}
    )
    image_cache = ImageCache(load_dataset(data).get_split("train"), DataConfig(size=IMAGE_SIZE))
    cases: dict[str, dict[str, Any]] = {"none": {}}
    cases |= {key: {key: value} for key, value in AUGMENTATION_VALUES.items()}
    cases["style"] = {"style": str(style_path), "style_share": 1}

    cell_width = IMAGE_SIZE + MARGIN
    cell_height = IMAGE_SIZE + CAPTION_HEIGHT + MARGIN
    row_count = math.ceil(len(cases) / COLUMN_COUNT)
    grid = Image.new("RGB", (COLUMN_COUNT * cell_width, row_count * cell_height), "white")
    for index, (name, settings) in enumerate(cases.items()):
        row, column = divmod(index, COLUMN_COUNT)
        x, y = column * cell_width, row * cell_height
        grid.paste(draw_augmented_sample(image_cache, settings), (x, y + CAPTION_HEIGHT))
        ImageDraw.Draw(grid).text((x + 2, y + 2), name, "black", ImageFont.load_default(14))
    grid.save(OUTPUT_PATH, quality=88)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], Path(directory))
