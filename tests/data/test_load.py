import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo4
from tests.data.helpers import (
    CLASSES,
    LABEL_LINE,
    LABEL_LINE_BOXES,
    count_images_and_boxes,
    load_boxes,
    write_coco,
    write_voc,
    write_yolo,
)
from tests.helpers import write_text
from yolo4 import UserError
from yolo4.config.schema import DataConfig
from yolo4.data.load import load_dataset, load_training_dataset

annotation_tuples = st.tuples(
    st.integers(0, 1), *[st.integers(0, 24)] * 2, *[st.integers(1, 24)] * 2
)


@pytest.mark.parametrize("write", [write_yolo, write_voc, write_coco])
@given(
    images=st.lists(st.lists(annotation_tuples, max_size=4, unique=True), min_size=1, max_size=4)
)
def test_each_format_gives_the_boxes_that_were_written(write, images):
    with tempfile.TemporaryDirectory() as directory:
        dataset = load_dataset(write(Path(directory), images))
    split = dataset.get_split("train")
    written = [(index, *box) for index, objects in enumerate(images) for box in objects]
    assert [image.file_name for image in split.images] == [f"{i}.png" for i in range(len(images))]
    assert split.image_indices.tolist() == [row[0] for row in written]
    assert [dataset.classes[i] for i in split.labels] == [CLASSES[row[1]] for row in written]
    expected = np.reshape([(x, y, x + w, y + h) for *_, x, y, w, h in written], (-1, 4))
    np.testing.assert_allclose(split.boxes, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("bccd", {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}),
        ("aquarium", {"train": (448, 3324), "val": (127, 909), "test": (63, 582)}),
        ("aquarium/data.yaml", {"train": (448, 3324), "val": (127, 909), "test": (63, 582)}),
    ],
)
def test_public_datasets_load_unmodified(reference_data, source, expected):
    assert count_images_and_boxes(load_dataset(reference_data / "data" / source)) == expected


def test_labeling_tool_exports_load_with_all_their_images(reference_data):
    for directory in (reference_data / "data/exports").iterdir():
        if directory.is_dir():
            splits = load_dataset(directory).splits.values()
            actual = {image.path.resolve() for split in splits for image in split.images}
            assert actual == {
                p.resolve() for p in directory.rglob("*") if p.suffix.lower() == ".jpg"
            }
            assert all(len(split.boxes) for split in splits)


@pytest.mark.parametrize(
    ("write", "file", "text", "message"),
    [
        (write_yolo, "train/labels/0.txt", "\n2 .5 .5 .1 .1", r"0.txt, line 2: class 2 is outside"),
        (write_yolo, "train/labels/0.txt", "0 32 24 10 10", "line 1: .* not pixels"),
        (write_yolo, "train/labels/0.txt", "0 0,5 0,5 0,1 0,1", "line 1: .* decimal points"),
        (write_yolo, "train/labels/0.txt", "0 nan .5 .1 .1", "line 1: .* finite"),
        (write_yolo, "train/labels/0.txt", "0 .5 .5 .1", "line 1: .* found 4 values"),
        (write_yolo, "train/labels/0.txt", "0 .5 .5 .5 .5 1 .2 .2 .1 .1", "several rows"),
        (write_yolo, "train/images/0.png", "text", "0.png: not a readable image"),
        (write_yolo, "data.yaml", "names: [a]\ntrain: missing", "line 2: missing does not exist"),
        (write_yolo, "data.yaml", "names: [a]\nnc: 2", "line 2: nc is 2"),
        (write_voc, "Annotations/0.xml", "<annotation>", "0.xml: not valid XML.*line 1"),
        (write_voc, "Annotations/9.xml", "<annotation/>", "9.xml: there is no image named 9"),
        (write_voc, "Annotations/0.xml", "<a><object><name>x</name></object></a>", "object 1"),
        (write_voc, "Annotations/0.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entities"),
        (write_voc, "ImageSets/Main/train.txt", "0\n5", "train.txt, line 2"),
        (write_coco, "annotations/instances_train2017.json", '{"images": [{}]}', r"images\[0\]"),
        (write_coco, "annotations/instances_train2017.json", '{"images": [', "truncated"),
    ],
)
def test_errors_name_the_file_the_location_and_the_cause(write, file, text, message, tmp_path):
    write_text(write(tmp_path, [[(0, 1, 1, 9, 9)]]) / file, text)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path)


def test_empty_or_missing_dataset_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no images"):
        load_dataset(tmp_path)
    with pytest.raises(UserError, match="no such data set"):
        load_dataset(tmp_path / "missing")


def test_error_in_an_unused_split_is_ignored(tmp_path):
    write_text(write_yolo(tmp_path, [[(1, 16, 12, 32, 24)]]) / "test/a.png", "junk")
    write_text(tmp_path / "data.yaml", "train: train/images\ntest: test\nnames: [a, b]")
    assert (
        load_training_dataset(tmp_path, DataConfig()).get_split("train").boxes.tolist()
        == LABEL_LINE_BOXES
    )
    with pytest.raises(UserError, match=r"a.png: not a readable image"):
        load_dataset(tmp_path, "test")


def test_edited_labels_are_reloaded_and_the_data_is_never_modified(tmp_path):
    root = write_yolo(tmp_path / "data", [[(1, 1, 1, 9, 9)]] * 3)
    load_boxes(root)
    write_text(root / "train/labels/0.txt", LABEL_LINE)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert load_boxes(root)[:1] == LABEL_LINE_BOXES
    yolo4.check(root, out=tmp_path / "report")
    yolo4.train("small", root, overrides=["data.size=64", "train.epochs=1", "model.width=0.25"])
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before
