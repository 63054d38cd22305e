"""The inputs on which an export is calibrated and verified."""

import cv2
import numpy as np
import torch
from torch import Tensor

from yolo4.config.schema import Config
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.images import read_image
from yolo4.inference.backends.base import to_input
from yolo4.inference.tta import InputImage, collate_views, make_views

CALIBRATION_IMAGE_COUNT = 64
NOISE_CELL_SIZE = 12  # pixels


def sample_split(split: DatasetSplit, image_count: int) -> DatasetSplit:
    """Return at most `image_count` images of `split`, selected with a fixed seed."""
    indices = np.random.default_rng(0).permutation(len(split))[:image_count]
    return split.subset(indices.tolist())


def load_pixel_batches(split: DatasetSplit, config: Config) -> list[Tensor]:
    """Return each image of `split` as a [1, H, W, 3] uint8 batch, resized and padded."""
    batches = []
    for image in split.images:
        view = next(make_views(InputImage.from_pixels(read_image(image.path)), config))
        batches.append(collate_views([view]))
    return batches


def load_calibration_batches(dataset: DetectionDataset, config: Config) -> list[Tensor]:
    """Return [1, 3, H, W] images in 0..1, from the training split if there is one."""
    split = dataset.splits.get("train") or dataset.get_split("val")
    batches = load_pixel_batches(sample_split(split, CALIBRATION_IMAGE_COUNT), config)
    return [to_input(pixels) for pixels in batches]


def generate_pixel_batches(config: Config) -> list[Tensor]:
    """Return [B, H, W, 3] uint8 smooth noise: at `data.size`, and at another size and batch."""
    rng = np.random.default_rng(0)
    stride = config.model.stride
    batches = []
    for batch_size, (width, height) in ((1, config.data.input_size), (3, (5 * stride, 3 * stride))):
        noise_shape = (batch_size, height // NOISE_CELL_SIZE, width // NOISE_CELL_SIZE, 3)
        noise = rng.integers(0, 256, noise_shape, dtype=np.uint8)
        images = [cv2.resize(image, (width, height)) for image in noise]
        batches.append(torch.from_numpy(np.stack(images)))
    return batches
