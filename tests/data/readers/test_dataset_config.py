import pytest

from tests.data.helpers import (
    count_images_and_boxes,
    count_issues,
    list_issue_examples,
    write_yolo_sample,
)
from tests.helpers import write_text
from yolo4.data.load import load_dataset


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("names: [cat, dog]", ["cat", "dog"]),
        ("nc: 2", ["class 0", "class 1"]),
        ("nc: 2\ntrain: images/train\nval: images/val", ["class 0", "class 1"]),
    ],
)
def test_config_needs_only_names_or_nc(text, expected, tmp_path):
    write_yolo_sample(write_yolo_sample(tmp_path, "train/a"), "val/b")
    for source in (write_text(tmp_path / "data.yaml", text), tmp_path):
        dataset = load_dataset(source)
        assert dataset.classes == expected
        assert count_images_and_boxes(dataset) == {"train": (1, 1), "val": (1, 1)}


def test_unused_keys_and_their_files_are_reported(tmp_path):
    write_yolo_sample(write_yolo_sample(tmp_path, "train/a"), "rain/b")
    text = "train: images/train\nrain: images/rain\nauthor: me\nval_split: 0.2\nnc: 2"
    path = write_text(tmp_path / "data.yaml", text)
    expected = [f"{path}, line 2: rain", f"{path}, line 4: val_split"]
    assert list_issue_examples(path, "unused_subset") == expected
    assert list_issue_examples(path, "unused_key") == [f"{path}, line 3: author"]
    assert list_issue_examples(tmp_path, "unused_image") == [str(tmp_path / "images/rain/b.png")]
    assert list_issue_examples(tmp_path, "unused_labels") == [str(tmp_path / "labels/rain/b.txt")]


def test_darknet_keys_are_reported(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "obj.names", "cat\ndog")
    write_text(tmp_path / "obj.data", "#x\nclasses=3\ntrain=old\ntrain=images\nnames=obj.names")
    assert {"class_count": 1, "unused_subset": 1}.items() <= count_issues(tmp_path).items()
