"""Data set writers and queries that several test modules of `yolo4.data` use."""

import json

import numpy as np

import yolo4
from tests.helpers import write_image, write_text
from yolo4.data.load import load_dataset

CLASSES = ["cat", "no"]  # YAML 1.1 would parse the second as a boolean
LABEL_LINE = "1 0.5 0.5 0.5 0.5\n"
LABEL_LINE_BOXES = [[16, 12, 48, 36]]  # in the 64x48 image of `write_image`
RECTANGLE_INPUT_SIZE = (160, 128)


def count_images_and_boxes(dataset):
    return {name: (len(split), len(split.boxes)) for name, split in dataset.splits.items()}


def load_boxes(source, split="train"):
    return load_dataset(source).get_split(split).boxes.tolist()


def count_issues(source):
    return {issue.kind: issue.count for issue in yolo4.check(source).problems.values()}


def list_issue_examples(source, kind):
    return yolo4.check(source).problems[kind].examples


def write_yolo(root, images):
    """Write 64x48 images. Each item of `images` is a list of (label, x, y, width, height)."""
    write_text(root / "data.yaml", "train: train/images\nnames: [cat, no]")
    for index, objects in enumerate(images):
        write_image(root / f"train/images/{index}.png")
        lines = [
            f"{label} {(x + w / 2) / 64} {(y + h / 2) / 48} {w / 64} {h / 48}\n"
            for label, x, y, w, h in objects
        ]
        write_text(root / f"train/labels/{index}.txt", "".join(lines))
    return root


def write_voc(root, images):
    for index, objects in enumerate(images):
        write_image(root / f"JPEGImages/{index}.png")
        body = "".join(
            f"<object><name>{CLASSES[label]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for label, x, y, w, h in objects
        )
        write_text(root / f"Annotations/{index}.xml", f"<annotation>{body}</annotation>")
    return root


def write_coco(root, images):
    labels = {
        "images": [{"id": 10 * i, "file_name": f"{i}.png"} for i in range(len(images))],
        "categories": [{"id": 7 - 2 * i, "name": name} for i, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": 10 * index, "category_id": 7 - 2 * label, "bbox": box}
            for index, objects in enumerate(images)
            for label, *box in objects
        ],
    }
    for index in range(len(images)):
        write_image(root / f"train2017/{index}.png")
    write_text(root / "annotations/instances_train2017.json", json.dumps(labels))
    return root


def write_yolo_sample(root, name="a", line=LABEL_LINE):
    write_image(root / f"images/{name}.png")
    write_text(root / f"labels/{name}.txt", line)
    return root


def write_coco_labels(path, images, **annotation):
    """Write one annotation, for the first of `images`: file names or COCO image records."""
    rows = [image if isinstance(image, dict) else {"file_name": image} for image in images]
    labels = {
        "images": [row | {"id": index} for index, row in enumerate(rows)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4]} | annotation],
    }
    return write_text(path, json.dumps(labels))


def find_mask_box(mask):
    """Return the xyxy bounding box of the nonzero pixels."""
    ys, xs = mask.nonzero()
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])


def compute_redness(pixels):
    return (pixels[..., 0].astype(int) - pixels[..., 1]) / 255
