from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from tests.data.helpers import RECTANGLE_INPUT_SIZE
from tests.helpers import make_augment_config
from yolo4.config.schema import DataConfig, TrainConfig
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.dataset import BoxAnnotation, ImageInfo, make_split
from yolo4.data.image_cache import ImageCache
from yolo4.data.load import load_dataset


class RenderedBatch(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    weights: np.ndarray


@pytest.fixture(scope="session")
def image_cache(synthetic_dataset):
    return ImageCache(load_dataset(synthetic_dataset).get_split("train"), DataConfig(size=64))


@pytest.fixture(scope="session")
def rectangle_cache(tmp_path_factory):
    """Gray images, each with one labeled red rectangle."""
    directory = tmp_path_factory.mktemp("rectangles")
    rng = np.random.default_rng(0)
    images, annotations = [], []
    for index, (width, height) in enumerate([(160, 128), (160, 90), (100, 128)] * 4):
        x, y = rng.integers(0, 40, 2).tolist()
        box = (x, y, x + int(rng.integers(20, 60)), y + int(rng.integers(20, 50)))
        image = Image.new("RGB", (width, height), (128, 128, 128))
        image.paste((255, 0, 0), box)
        image.save(directory / f"{index}.png")
        images.append(ImageInfo(directory / f"{index}.png", width, height))
        annotations.append(BoxAnnotation(index, 0, *box))
    return ImageCache(make_split(images, annotations), DataConfig(size=RECTANGLE_INPUT_SIZE))


@pytest.fixture
def render_rectangles(rectangle_cache):
    """A function that returns the pixels of a batch, and each sample's first box and its weight."""

    def render(batch_index=0, random_shapes=0, **settings):
        train_config = TrainConfig(batch=24, random_shapes=random_shapes)
        dataset = BatchDataset(rectangle_cache, make_augment_config(**settings), train_config, 0)
        batch = dataset.build_batch(BatchRequest(batch_index))
        return RenderedBatch(
            batch.pixels.numpy(),
            batch.targets.boxes[:, 0].numpy(),
            batch.targets.weights[:, 0].numpy(),
        )

    return render
