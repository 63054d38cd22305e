import pytest

from tests.data.helpers import write_yolo_sample
from tests.helpers import write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset


def test_nc_takes_its_names_from_a_name_file(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "classes.txt", "cat\ndog")
    write_text(tmp_path / "model.yaml", "nc: 80\nbackbone: []")
    write_text(tmp_path / "pets.yaml", "nc: 2")
    assert load_dataset(tmp_path).classes == ["cat", "dog"]


def test_class_numbers_may_have_gaps(tmp_path):
    write_yolo_sample(tmp_path, line="7 .5 .5 .5 .5\n2 .2 .2 .1 .1")
    write_text(tmp_path / "data.yaml", "train: images\nnc: 8\nnames: {7: dog, 2: cat}")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, dataset.get_split("train").labels.tolist()) == (["cat", "dog"], [1, 0])
    with pytest.raises(UserError, match="line 1: class 1 is not among the class numbers"):
        load_dataset(write_yolo_sample(tmp_path))


def test_empty_class_name_is_rejected(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "data.yaml", "names:\n  0: cat\n  1:")
    with pytest.raises(UserError, match="line 1: the name of class 1 is empty"):
        load_dataset(tmp_path)


def test_only_trailing_empty_lines_are_allowed_in_a_name_file(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "obj.names", "cat\ndog\n\n \n")
    assert load_dataset(tmp_path).classes == ["cat", "dog"]
    write_text(tmp_path / "obj.names", "cat\n\ndog\nfox")
    with pytest.raises(UserError, match=r"obj.names, line 2: the line is empty.* dog"):
        load_dataset(tmp_path)
