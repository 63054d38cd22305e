"""The time to load a synthetic dataset with COCO's box and polygon point counts."""

import os
import sys
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from benchmarks.harness import YOLO_LABEL_FORMAT, BenchmarkContext, run_timed

BOXES_PER_IMAGE = 7.3
POLYGON_POINT_COUNT = 28
CLASS_COUNT = 80
IMAGE_WIDTH, IMAGE_HEIGHT = 640, 480
MAX_HARD_LINKS = 50_000  # per image file; file systems allow few more
YOLO4_SCRIPT = "import sys; from yolo4.data.load import load_dataset; load_dataset(sys.argv[1])"
PYCOCOTOOLS_SCRIPT = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"
Annotation = tuple[int, list[float]]  # the class index, and [x, y, width, height]


def measure_reading(benchmark: BenchmarkContext, image_count: int) -> None:
    """Log the time and memory of a process that loads `image_count` images in each format."""
    rng = np.random.default_rng(0)

    def sample_annotation() -> Annotation:
        return int(rng.integers(CLASS_COUNT)), rng.uniform(5, 230, 4).round(2).tolist()

    images = [
        [sample_annotation() for _ in range(box_count)]
        for box_count in rng.poisson(BOXES_PER_IMAGE, image_count)
    ]
    writers = {"coco": _write_coco, "yolo": _write_yolo, "voc": _write_voc}
    for name, write_labels in writers.items():
        root = benchmark.make_directory()
        _write_images(root / "images", image_count)
        (root / "labels").mkdir()
        write_labels(root / "labels", images)
        readers = {"yolo4": (YOLO4_SCRIPT, root)}
        if name == "coco":
            readers["pycocotools"] = (PYCOCOTOOLS_SCRIPT, root / "labels/train.json")
        for reader, (script, source) in readers.items():
            usage = run_timed(sys.executable, "-c", script, source)
            benchmark.log_result(
                "reading", format=name, images=image_count, reader=reader, **usage._asdict()
            )


def _write_images(directory: Path, image_count: int) -> None:
    directory.mkdir()
    for index in range(image_count):
        if index % MAX_HARD_LINKS == 0:
            link_target = directory / f"{index}.jpg"
            Image.new("RGB", (IMAGE_WIDTH, IMAGE_HEIGHT)).save(link_target)
        else:
            os.link(link_target, directory / f"{index}.jpg")


def _write_coco(directory: Path, images: list[list[Annotation]]) -> None:
    coordinates = np.linspace(9, 400, 2 * POLYGON_POINT_COUNT).round(2).tolist()
    polygon = msgspec.Raw(msgspec.json.encode([coordinates]))
    rows = ((index, *row) for index, objects in enumerate(images) for row in objects)
    labels = {
        "images": [
            {"id": index, "file_name": f"{index}.jpg", "width": IMAGE_WIDTH, "height": IMAGE_HEIGHT}
            for index in range(len(images))
        ],
        "categories": [{"id": label, "name": f"c{label}"} for label in range(CLASS_COUNT)],
        "annotations": [
            {"segmentation": polygon, "area": round(box[2] * box[3], 4), "iscrowd": 0}
            | {"image_id": image_id, "bbox": box, "category_id": label, "id": annotation_id}
            for annotation_id, (image_id, label, box) in enumerate(rows)
        ],
    }
    (directory / "train.json").write_bytes(msgspec.json.encode(labels))


def _write_yolo(directory: Path, images: list[list[Annotation]]) -> None:
    (directory / "classes.txt").write_text("".join(f"c{label}\n" for label in range(CLASS_COUNT)))
    for index, objects in enumerate(images):
        lines = []
        for label, (x, y, w, h) in objects:
            box = np.divide([x + w / 2, y + h / 2, w, h], [IMAGE_WIDTH, IMAGE_HEIGHT] * 2)
            lines.append(YOLO_LABEL_FORMAT % (label, *box) + "\n")
        (directory / f"{index}.txt").write_text("".join(lines))


def _write_voc(directory: Path, images: list[list[Annotation]]) -> None:
    for index, objects in enumerate(images):
        body = "".join(
            f"<object><name>c{label}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w:.2f}</xmax><ymax>{y + h:.2f}</ymax></bndbox></object>"
            for label, (x, y, w, h) in objects
        )
        (directory / f"{index}.xml").write_text(f"<annotation>{body}</annotation>")
