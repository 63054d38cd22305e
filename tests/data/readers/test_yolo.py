import pytest

from tests.data.helpers import LABEL_LINE_BOXES, load_boxes, write_yolo
from tests.helpers import write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.5 0.5 0.5\r\n\r\n",
        "1.0\t5e-1  .5 .5 .5 0.93",
        "1 0.25 0.25 0.75 0.25 0.5 0.75",
    ],
)
def test_line_formats_of_labeling_tools_are_parsed(text, tmp_path):
    write_text(write_yolo(tmp_path, [[]]) / "train/labels/0.txt", text)
    split = load_dataset(tmp_path).get_split("train")
    assert (split.labels.tolist(), split.boxes.tolist()) == ([1], [[16, 12, 48, 36]])


def test_polygon_scores_and_declared_keypoints_are_ignored(tmp_path):
    label = write_yolo(tmp_path, [[]]) / "train/labels/0.txt"
    write_text(label, "1 0.25 0.25 0.75 0.25 0.5 0.75 0.9")
    assert load_boxes(tmp_path) == LABEL_LINE_BOXES
    write_text(label, "1 0.5 0.5 0.5 0.5 0.3 0.3 2")
    with pytest.raises(UserError, match="keypoints"):
        load_dataset(tmp_path)
    write_text(tmp_path / "data.yaml", "train: train/images\nnames: [a, b]\nkpt_shape: [1, 3]")
    assert load_boxes(tmp_path) == LABEL_LINE_BOXES
