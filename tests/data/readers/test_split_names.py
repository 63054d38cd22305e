import json
import os

import pytest

from tests.data.helpers import LABEL_LINE, count_images_and_boxes, count_issues, write_voc
from tests.helpers import write_image, write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset
from yolo4.data.readers.paths import NameIndex


def write_directories(root, directories):
    write_text(root / "classes.txt", "a\nb")
    for directory in directories:
        write_image(root / directory / "0.png")
        write_text(root / directory / "0.txt", LABEL_LINE)
    return root


@pytest.mark.parametrize(
    "expected",
    [
        {"train/train": "train", "val/train": "val", "val/test_tube": "val", "test/train": "test"},
        {"train/test_tube": "train", "train/flask": "train", "valid/flask": "val"},
        {"train/train": "train", "train/val": "val", "bus/train": "train", "bus/val": "val"},
        {"test_tube/train": "train", "test_tube/val": "val", "flask/val": "val"},
        {"flask": "train", "test_tube": "train", "train": "train"},
        {"valid": "train", "invalid": "train"},
        {"TrainData": "train", "ValData": "val", "testset": "test", "TestImages2": "test"},
        {"trainingset": "train", "VALIDATIONDATA": "val", "contest": "train", "interval": "train"},
        {"Drone-DET-train": "train", "Drone-DET-val": "val", "Drone-DET-test-dev": "test"},
        {"train_night": "train", "test_night": "test", "other": "train"},
        {"train": "train", "val_night": "val"},
        {"train/train": "train", "train/val": "val", "test": "test"},
    ],
    ids=" ".join,
)
def test_directory_names_determine_splits(expected, tmp_path):
    dataset = load_dataset(write_directories(tmp_path, expected))
    actual = {
        image.path.parent.relative_to(tmp_path).as_posix(): name
        for name, split in dataset.splits.items()
        for image in split.images
    }
    assert actual == expected


def test_an_inexact_split_name_is_reported(tmp_path):
    assert (
        count_issues(write_directories(tmp_path / "a", ["flask", "test_tube"]))["split_word"] == 1
    )
    with pytest.raises(UserError, match="test_tube: the name is ambiguous"):
        load_dataset(write_directories(tmp_path / "b", ["train", "test_tube"]))


def test_voc_and_coco_ignore_class_directories_too(tmp_path):
    for directory in ("TrainSet/test_tube", "ValSet/train"):
        write_voc(tmp_path / "voc" / directory, [[(0, 1, 1, 9, 9)]])
        write_image(tmp_path / "coco" / directory / "0.png")
        labels = {"images": [{"id": 1, "file_name": "0.png"}], "categories": [{"id": 1}]}
        write_text(tmp_path / "coco" / directory / "test_tube.json", json.dumps(labels))
    assert count_images_and_boxes(load_dataset(tmp_path / "voc")) == {
        "train": (1, 1),
        "val": (1, 1),
    }
    assert count_images_and_boxes(load_dataset(tmp_path / "coco")) == {
        "train": (1, 0),
        "val": (1, 0),
    }


@pytest.mark.parametrize("variant", ["directories", "list", "voc"])
def test_name_lookups_are_linear_in_the_directory_count(variant, tmp_path, monkeypatch):
    def count_operations(directory_count):
        root = tmp_path / str(directory_count)
        names = [f"frames_{index}" for index in range(directory_count)]
        if variant == "voc":
            for name in names:
                write_image(root / "JPEGImages" / name / "0.png", 8, 8)
                write_text(root / "Annotations" / name / "0.xml", "<annotation/>")
        else:
            write_directories(root, names)
        if variant == "list":
            write_text(root / "train.txt", "\n".join(f"{name}/0.png" for name in names))
            write_text(root / "data.yaml", "train: train.txt\nnc: 2")
        operations = []
        with monkeypatch.context() as patch:
            for target, name in [(os, "listdir"), (os, "scandir"), (NameIndex, "match")]:
                original = getattr(target, name)
                patch.setattr(target, name, lambda *a, f=original: operations.append(a) or f(*a))
            assert len(load_dataset(root).get_split("train")) == directory_count
        root_listing_count = sum(arguments[0] in (root, str(root)) for arguments in operations)
        return len(operations), root_listing_count

    (small_total, small_root), (large_total, large_root) = map(count_operations, (10, 40))
    assert large_total <= 4 * small_total and large_root == small_root
