"""An ablation of the tuned defaults, on synthetic datasets that they were not tuned on.

Each class is one object crop from a labeled image. It is pasted onto other images with a random
size, rotation and brightness.
"""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import yolo4
from benchmarks.harness import YOLO_LABEL_FORMAT, BenchmarkContext
from yolo4.data.dataset import DatasetSplit
from yolo4.data.images import read_and_verify_image
from yolo4.data.load import load_dataset

IMAGE_SIZE = 320
VAL_IMAGE_COUNT = 100
MIN_CROP_SIZE = 96  # pixels, in the source image
STUDY = {
    "design": "leave_one_out",
    "set": {"data.size": IMAGE_SIZE, "train.validation_share": 0},
    "factors": {
        "start-size": {"on": {"train.start_size": "auto"}, "off": {"train.start_size": "off"}},
        "adamw-lr": {"on": {"train.adamw_lr": "auto"}, "off": {"train.adamw_lr": 1}},
        "closing": {"on": {"augment.closing": "auto"}, "off": {"augment.closing": 0.2}},
    },
}


class SyntheticDatasetSpec(NamedTuple):
    class_count: int
    object_size_range: tuple[int, int]  # in pixels
    max_objects_per_image: int
    train_image_count: int


DATASET_SPECS = {
    "large objects": SyntheticDatasetSpec(8, (150, 300), 1, 300),
    "small objects": SyntheticDatasetSpec(6, (10, 24), 12, 300),
    "many classes": SyntheticDatasetSpec(40, (32, 96), 8, 500),
    "few images": SyntheticDatasetSpec(5, (32, 128), 4, 30),
}


def measure_defaults(
    benchmark: BenchmarkContext, source_data: Path, minutes: float, seed_count: int
) -> None:
    """Run STUDY on each synthetic dataset, and log each factor's effect on validation AP."""
    study = benchmark.make_directory() / "study.yaml"
    study.write_text(json.dumps(STUDY))
    source_split = load_dataset(source_data).get_split("val")
    overrides = {"train.minutes": minutes, "seeds": seed_count}
    for name, spec in DATASET_SPECS.items():
        data = _generate_dataset(benchmark.make_directory(), source_split, spec)
        ablation = yolo4.ablate(study, data, out=benchmark.make_directory(), overrides=overrides)
        default_ap = ablation.mean(frozenset(STUDY["factors"]), "AP")
        for effect in ablation.effects:
            estimate = effect.changes["AP"]
            low, high = estimate.interval
            values = {"change": estimate.change, "low": low, "high": high}
            benchmark.log_result("defaults", data=name, AP=default_ap, factor=effect.name, **values)


def _generate_dataset(directory: Path, source: DatasetSplit, spec: SyntheticDatasetSpec) -> Path:
    rng = np.random.default_rng(0)
    is_large = (source.boxes[:, 2:] - source.boxes[:, :2]).min(1) >= MIN_CROP_SIZE
    box_indices = np.flatnonzero(is_large & ~source.crowd)
    crops = []
    for box_index in rng.choice(box_indices, spec.class_count, replace=False):
        left, top, right, bottom = source.boxes[box_index].astype(int)
        pixels = read_and_verify_image(source.images[source.image_indices[box_index]])
        crops.append(pixels[top:bottom, left:right])
    backgrounds = [
        cv2.resize(read_and_verify_image(image), (IMAGE_SIZE, IMAGE_SIZE))
        for image in source.images
    ]
    splits = {
        "train": (spec.train_image_count, backgrounds[::2]),
        "val": (VAL_IMAGE_COUNT, backgrounds[1::2]),
    }
    for name, (image_count, split_backgrounds) in splits.items():
        (directory / name / "images").mkdir(parents=True)
        (directory / name / "labels").mkdir()
        for index in range(image_count):
            image = split_backgrounds[index % len(split_backgrounds)].copy()
            rows = _paste_objects(image, crops, spec, rng)
            cv2.imwrite(str(directory / name / "images" / f"{index}.jpg"), image[..., ::-1])
            np.savetxt(directory / name / "labels" / f"{index}.txt", rows, YOLO_LABEL_FORMAT)
    class_names = [f"object {label}" for label in range(spec.class_count)]
    dataset_config = {name: f"{name}/images" for name in splits} | {"names": class_names}
    (directory / "data.yaml").write_text(json.dumps(dataset_config))
    return directory


def _paste_objects(
    image: np.ndarray, crops: list[np.ndarray], spec: SyntheticDatasetSpec, rng: np.random.Generator
) -> list[list[float]]:
    """Paste non-overlapping elliptical crops into `image`, and return their YOLO label rows."""
    rows = []
    occupied_mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), bool)
    object_count = rng.integers(1, spec.max_objects_per_image + 1)
    for label in rng.integers(len(crops), size=object_count):
        size = (rng.uniform(*spec.object_size_range) * rng.uniform(0.7, 1, 2)).astype(int)
        top_left = rng.integers(IMAGE_SIZE - size)
        left, top = top_left
        right, bottom = top_left + size
        region = np.s_[top:bottom, left:right]
        if occupied_mask[region].any():
            continue
        occupied_mask[region] = True
        rotation = cv2.getRotationMatrix2D((size / 2).tolist(), rng.uniform(-25, 25), 1)
        pixels = cv2.resize(crops[label], size.tolist(), interpolation=cv2.INTER_AREA)
        pixels = cv2.warpAffine(pixels, rotation, size.tolist(), borderMode=cv2.BORDER_REFLECT)
        x, y = np.meshgrid(*((np.arange(side) + 0.5) / side * 2 - 1 for side in size))
        ellipse_mask = x**2 + y**2 <= 1
        image[region][ellipse_mask] = (pixels[ellipse_mask] * rng.uniform(0.7, 1.3)).clip(0, 255)
        rows.append([label, *(top_left + size / 2) / IMAGE_SIZE, *size / IMAGE_SIZE])
    return rows
