import unicodedata

import pytest

from tests.data.helpers import (
    LABEL_LINE,
    LABEL_LINE_BOXES,
    count_images_and_boxes,
    count_issues,
    list_issue_examples,
    load_boxes,
    write_yolo_sample,
)
from tests.helpers import write_image, write_text
from yolo4.data.load import load_dataset


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("a b.c.JPG", "a b.c.txt"),
        ("a.png", "a.TXT"),
        ("a.png", "a.png.txt"),
        ("images/café 猫.png", unicodedata.normalize("NFD", "labels/café 猫.txt")),
        ("Images/train/day/a.png", "LABELS/train/day/a.txt"),
        ("train_images/a.png", "train_labels/a.txt"),
        ("imgs/a.png", "annotations/a.txt"),
        ("JPEGImages/a.png", "labels/a.txt"),
        ("images/set/images/a.png", "images/set/labels/a.txt"),
    ],
)
def test_label_file_is_found_in_each_layout(image, label, tmp_path):
    write_image(tmp_path / image)
    directory = write_text(tmp_path / label, LABEL_LINE).parent
    write_text(directory / "classes.txt", "cat\r\ndog\r\n")
    for junk_name in (
        "__MACOSX/._a.png",
        f"{image.rpartition('/')[0]}/._a.png".lstrip("/"),
        ".DS_Store",
    ):
        write_text(tmp_path / junk_name, "junk")
    assert load_boxes(tmp_path) == LABEL_LINE_BOXES
    assert count_issues(tmp_path).keys() == {"untrained_class", "no_validation"}


def test_labels_of_another_split_are_never_used(tmp_path):
    for name in ("train", "val"):
        write_image(tmp_path / f"{name}_images/a.png", 64 + len(name))
    write_text(tmp_path / "train_labels/a.txt", LABEL_LINE)
    write_text(tmp_path / "classes.txt", "a\nb")
    assert count_images_and_boxes(load_dataset(tmp_path)) == {"train": (1, 1), "val": (1, 0)}


def test_adjacent_labels_take_priority_over_a_nonstandard_directory(tmp_path):
    root = tmp_path / "labels/pets"
    for name in ("a", "background"):
        write_image(root / f"images/{name}.png")
        write_text(root / f"labels_old/{name}.txt", "0 .1 .1 .1 .1")
    write_text(root / "images/a.txt", LABEL_LINE)
    write_text(root / "classes.txt", "a\nb")
    assert load_boxes(root) == LABEL_LINE_BOXES


def test_label_names_match_across_case_unless_an_exact_name_exists(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "classes.txt", "cat\ndog")
    for name in ("A", "B"):
        write_image(tmp_path / f"images/{name}.png")
    write_text(tmp_path / "labels/b.txt", LABEL_LINE)
    split = load_dataset(tmp_path).get_split("train")
    assert [split.images[index].file_name for index in split.image_indices] == ["B.png", "a.png"]


def test_shared_and_overridden_label_files_are_reported(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "classes.txt", "cat\ndog")
    write_image(tmp_path / "images/a.jpg")
    overridden = write_text(tmp_path / "images/a.txt", LABEL_LINE)
    assert count_issues(tmp_path)["shared_label"] == 1
    assert list_issue_examples(tmp_path, "unused_labels") == [str(overridden)]
