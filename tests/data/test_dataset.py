from tests.data.helpers import write_voc
from yolo4.data.load import load_dataset


def test_boxes_are_clipped_or_dropped(tmp_path, capsys):
    dataset = load_dataset(write_voc(tmp_path, [[(0, 60, -2, 9, 9), (0, 5, 5, 0, 9)]]))
    assert dataset.get_split("train").boxes.tolist() == [[60, 0, 64, 7]]
    assert "1 box(es) dropped" in capsys.readouterr().err
