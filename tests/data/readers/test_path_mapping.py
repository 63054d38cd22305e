import pytest

from tests.data.helpers import LABEL_LINE_BOXES, load_boxes, write_yolo, write_yolo_sample
from tests.helpers import write_image, write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset


@pytest.mark.parametrize(
    "lines",
    [
        "train: /home/someone/pets/train/images",
        r"train: C:\Users\Someone\pets\train\images",
        "train: ../train/images",
        "path: /content/pets\ntrain: train/images",
        "path: D:/work/pets/train\ntrain: images",
        "train: [train/images, ./train/images]",
        "train: [train/images/0.png]",
        "train: lists/train.txt",
    ],
)
def test_paths_from_another_machine_are_mapped(lines, tmp_path):
    root = write_yolo(tmp_path / "pets", [[(1, 16, 12, 32, 24)]])
    write_text(root / "lists/train.txt", "E:\\old\\pets\\train\\images\\0.png\r\n\r\n")
    write_text(root / "data.yaml", f"{lines}\nnames: {{0: cat, 1: no}}")
    assert load_boxes(root) == load_boxes(root / "data.yaml") == LABEL_LINE_BOXES


def test_ambiguous_relative_path_is_rejected(tmp_path):
    root = write_yolo(tmp_path / "pets", [[]])
    write_image(tmp_path / "train/images/other.png")
    write_text(root / "data.yaml", "train: ../train/images\nnames: [a]")
    with pytest.raises(UserError, match=r"line 1: \.\./train/images could be .* or "):
        load_dataset(root)


def test_missing_path_does_not_resolve_to_another_entry(tmp_path):
    write_image(tmp_path / "images/a.png")
    write_text(tmp_path / "data.yaml", "train: images\nval: /old/holdout/images\nnames: [a]")
    write_text(
        tmp_path / "other.yaml", "train: /old/pets/images\nval: /old/holdout/images\nnames: [a]"
    )
    for name in ("data.yaml", "other.yaml"):
        with pytest.raises(UserError, match="line 2: /old/holdout/images does not exist"):
            load_dataset(tmp_path / name)


def test_missing_split_directory_does_not_resolve_to_a_same_named_one(tmp_path):
    write_image(tmp_path / "images/0.png")
    write_text(tmp_path / "data.yaml", "names: [a]\ntrain: images\nval: /old/valid/images")
    with pytest.raises(UserError, match="line 3: /old/valid/images does not exist"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["images/day/a.png", "C:\\old\\images\\night\\b.png"], None),
        (["/ann/pets/images/day/a.png", "/bob/images/night/B.PNG"], None),
        (["images/day/a.png", "images/night/c.png"], "line 2: images/night/c.png does not exist"),
        (["images/day/a.png", "fog/c.png"], "line 2: fog/c.png does not exist"),
        (["/old/rain/c.png", "/old/fog/c.png"], "line 2: .* both it and /old/rain/c.png resolve"),
    ],
)
def test_list_entries_resolve_or_are_reported(lines, message, tmp_path):
    write_yolo_sample(write_yolo_sample(tmp_path, "day/a"), "night/b")
    write_image(tmp_path / "c.png")
    write_text(tmp_path / "train.txt", "\n".join(lines))
    write_text(tmp_path / "data.yaml", "train: train.txt\nnc: 2")
    if message:
        with pytest.raises(UserError, match=message):
            load_dataset(tmp_path)
    else:
        assert load_boxes(tmp_path) == LABEL_LINE_BOXES * 2


def test_a_stale_root_may_have_a_split_word_in_its_name(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "data.yaml", "train: /old/train_data/images\nnc: 2")
    assert load_boxes(tmp_path) == LABEL_LINE_BOXES
