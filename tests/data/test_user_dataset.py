import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import yolo4
from tests.helpers import FAST_OVERRIDES, write_image
from tests.training.helpers import CLASSES, have_equal_weights, train_until_interrupted
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.data.user_dataset import UserData, write_user_data

PIXELS = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)
BOXES, LABELS = [[4, 6, 20.5, 30], [10, 12, 60, 40]], [2, 0]
VALID_ITEM = (PIXELS, BOXES, LABELS)


class InMemoryDataset(torch.utils.data.Dataset):
    def __init__(self, split):
        self.split = split
        self.read_indices = []

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        self.read_indices.append(index)
        mask = self.split.image_indices == index
        image = read_image(self.split.images[index].path)
        return image, self.split.boxes[mask], self.split.labels[mask]


def convert_items(items, classes=None):
    write_user_data(UserData(items, None, classes), Path("data"))
    return load_dataset("data")


def test_every_image_type_is_stored_losslessly_and_a_path_is_referenced(capsys):
    path = write_image(Path("images/a b.png"))
    write_image(Path("images/not in the data set.png"))
    images = [str(path), path, Image.open(path), PIXELS, TENSOR, TENSOR / 255]
    split = convert_items([(image, BOXES, LABELS) for image in images]).get_split("train")
    assert [image.id for image in split.images] == list(range(6))
    assert split.images[0].path == path.resolve()
    assert len(list(Path("data").rglob("*.png"))) == 5  # the repeated path is among them
    for image in split.images:
        assert np.array_equal(read_image(image.path), PIXELS)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("image", [PIXELS[..., 0], PIXELS[..., :1], TENSOR[:1]])
def test_grayscale_image_becomes_rgb(image):
    (info,) = convert_items([(image, BOXES, LABELS)]).get_split("train").images
    assert np.array_equal(read_image(info.path), PIXELS[..., [0, 0, 0]])


def test_tuple_and_torchvision_targets_give_the_same_labels():
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(48, 64))
    target = {"boxes": boxes, "labels": torch.tensor(LABELS), "iscrowd": [0, 1], "image_id": 9}
    empty_target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}
    items = [VALID_ITEM, (PIXELS, [], []), (tv_tensors.Image(TENSOR), target)]
    dataset = convert_items([*items, (PIXELS, empty_target)])
    split = dataset.get_split("train")
    assert dataset.classes == ["class 0", "class 1", "class 2"] and len(split) == 4
    assert split.boxes.tolist() == BOXES * 2 and split.labels.tolist() == LABELS * 2
    assert split.image_indices.tolist() == [0, 0, 2, 2]
    assert split.crowd.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (PIXELS, r"the item is .*expected \(image, boxes, labels\)"),
        ((PIXELS, {"bboxes": BOXES}), r"keys are \['bboxes'\]; expected boxes and labels"),
        ((None, BOXES, LABELS), "the image has the type NoneType"),
        (("missing.jpg", BOXES, LABELS), r"missing\.jpg: No such file"),
        ((PIXELS / 255, BOXES, LABELS), "float64 array"),
        ((TENSOR.numpy(), BOXES, LABELS), r"shape \[3, 48, 64\]; expected uint8 \[height"),
        ((torch.from_numpy(PIXELS), BOXES, LABELS), r"tensor of shape \[48, 64, 3\]"),
        ((TENSOR / 255 - 0.5, BOXES, LABELS), "from -0.5 to 0.5; expected floats from 0 to 1"),
        ((TENSOR * torch.nan, BOXES, LABELS), "from nan to nan"),
        ((Image.new("F", (8, 8)), BOXES, LABELS), "the mode F"),
        ((PIXELS, BOXES[0], [0]), r"boxes has the shape \[4\]; expected \[N, 4\]"),
        ((PIXELS, [[30, 20, 10, 10]], [0]), r"a box is \[30.0, 20.0, 10.0, 10.0\]; expected"),
        ((PIXELS, [[0, 0, np.inf, 10]], [0]), "expected finite"),
        (
            (PIXELS, tv_tensors.BoundingBoxes(BOXES, format="XYWH", canvas_size=(48, 64)), LABELS),
            "the format XYWH",
        ),
        ((PIXELS, BOXES, [0]), r"labels has the shape \[1\]; expected \[2\]"),
        ((PIXELS, BOXES, ["cat", "dog"]), "expected an array of numbers"),
        ((PIXELS, BOXES, [0, 3]), "a label is 3; expected a class index from 0 to 2"),
        ((PIXELS, BOXES, [0, -1]), "a label is -1"),
        ((PIXELS, BOXES, [0, 0.5]), "a label is 0.5"),
    ],
)
def test_invalid_item_is_reported_with_its_index(item, message):
    with pytest.raises(yolo4.UserError, match=rf"^val_data\[1\]: .*{message}"):
        write_user_data(UserData([VALID_ITEM], [VALID_ITEM, item], CLASSES), Path("data"))


def test_exception_in_getitem_is_the_cause_of_the_error():
    with pytest.raises(yolo4.UserError, match=r"^data\[1\] raised KeyError") as raised:
        convert_items({0: VALID_ITEM, 2: VALID_ITEM})
    assert isinstance(raised.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": iter([VALID_ITEM])}, "expected a map-style data set"),
        ({"data": []}, "data has no items"),
        ({"data": [VALID_ITEM], "val_data": "val"}, "val_data has the type str"),
        ({"data": [VALID_ITEM], "classes": "abc"}, "expected a list of class names"),
        ({"data": [VALID_ITEM], "classes": ["a", "b", "a"]}, "contains 'a' 2 times"),
        ({"data": [VALID_ITEM, (PIXELS, BOXES, [0])]}, r"data\[1\]: labels has the shape"),
        ({"data": [(PIXELS, np.array(BOXES) / 64, LABELS)]}, "as if normalized"),
        ({"data": "path", "classes": CLASSES}, "need a map-style data set"),
    ],
)
def test_invalid_data_leaves_nothing_behind(arguments, message):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.train("small", out="runs/run", overrides=FAST_OVERRIDES, **arguments)
    assert not any(Path().iterdir())


@pytest.mark.slow
def test_run_equals_one_on_files_and_resumes_without_the_objects(synthetic_dataset):
    shutil.copytree(synthetic_dataset, "files")
    for path in Path("files").rglob("*.jpg"):  # training would decode a JPEG at a reduced size
        Image.fromarray(read_image(path)).save(path.with_suffix(".png"))
        path.unlink()
    dataset = load_dataset("files")
    data, val_data = (InMemoryDataset(dataset.get_split(name)) for name in ("train", "val"))
    train_until_interrupted(data, "run", 5, val_data=val_data, classes=CLASSES)
    assert data.read_indices == list(range(20))
    with pytest.raises(yolo4.UserError, match="Omit data"):
        yolo4.train(resume="run", data=data)

    run = yolo4.train(resume=shutil.move("run", "moved"))
    expected_run = yolo4.train("small", "files", overrides=FAST_OVERRIDES)
    assert have_equal_weights(expected_run, run)
    assert yolo4.load(run).classes == CLASSES
    assert yolo4.evaluate(run, "moved/data")["images"] == run.metrics["images"] == 4


def test_validation_items_are_held_out_without_val_data(synthetic_dataset):
    data = InMemoryDataset(load_dataset(synthetic_dataset).get_split("train"))
    run = yolo4.train("small", data, overrides=[*FAST_OVERRIDES, "train.epochs=1"])
    assert yolo4.evaluate(run, run.folder / "data")["images"] == run.metrics["images"] == 4


@pytest.mark.slow
def test_several_ranks_read_the_converted_data(synthetic_dataset, capsys):
    data = InMemoryDataset(load_dataset(synthetic_dataset).get_split("train"))
    run = yolo4.train("small", data, overrides=[*FAST_OVERRIDES, "device=cpu,cpu"])
    assert run.metrics["images"] == 4 and "on cpu and 1 more" in capsys.readouterr().out
