import json

import pytest

from tests.data.helpers import load_boxes, write_coco_labels
from tests.helpers import write_image, write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset


@pytest.mark.parametrize("source", ["coco", "coco/annotations/instances_val2017.json"])
def test_image_ids_category_ids_and_crowds_are_preserved(reference_data, source):
    original = json.loads(
        (reference_data / "data/coco/annotations/instances_val2017.json").read_text()
    )
    split = load_dataset(reference_data / "data" / source).get_split("val")
    assert (len(split), len(split.boxes)) == (206, len(original["annotations"]))
    assert split.crowd.sum() == sum(row["iscrowd"] for row in original["annotations"]) > 0
    assert [image.id for image in split.images] == [image["id"] for image in original["images"]]
    assert split.category_ids["toothbrush"] == 90


def test_ids_may_have_any_type_and_differ_between_splits(tmp_path):
    for name, (cat, dog, image) in {"train": (0, 9, 0), "valid": ("7", "2", "5")}.items():
        write_image(tmp_path / name / "a.png")
        categories = [(dog, "dog", "pets"), (cat, "cat", "pets"), (99, "pets", "none")]
        labels = {
            "images": [{"id": image, "file_name": "a.png"}],
            "categories": [
                dict(zip(("id", "name", "supercategory"), row, strict=True)) for row in categories
            ],
            "annotations": [
                {"image_id": int(image), "category_id": int(cat), "bbox": [1, 2, 3, 4]}
            ],
        }
        write_text(tmp_path / name / "_annotations.coco.json", json.dumps(labels))
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["dog", "cat"]
    for name in ("train", "val"):
        assert dataset.get_split(name).labels.tolist() == [1]
        assert dataset.get_split(name).areas.tolist() == [12]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (["a.png", "..\\upload\\b.png"], ["images/a.png", "images/b.png"]),
        (["/x/1/a.png", "D:/y/b.png", "c.png"], ["images/a.png", "images/b.png", "images/c.png"]),
        (["/x/day/a.png", "/x/night/a.png"], ["images/day/a.png", "images/night/a.png"]),
        (["a.png", "B.PNG"], ["val/images/a.png", "val/images/b.png"]),
        (["a.png"], ["images/validation/a.png"]),
        (
            [{"coco_url": f"http://example.com/{name}2017/a.png"} for name in ("train", "val")],
            ["train2017/a.png", "val2017/a.png"],
        ),
    ],
)
def test_image_paths_are_resolved(images, expected, tmp_path):
    paths = [write_image(tmp_path / name) for name in expected]
    file = write_coco_labels(tmp_path / "annotations/pets_val.json", images)
    for source in (tmp_path, file):
        assert [image.path for image in load_dataset(source).get_split("val").images] == paths


@pytest.mark.parametrize(
    "images", [["/x/day/a.png", "/x/night/a.png"], ["a.png", "night/a.png"], ["a.png", "a.png"]]
)
def test_two_entries_for_one_file_are_rejected(images, tmp_path):
    write_image(tmp_path / "images/a.png")
    write_coco_labels(tmp_path / "labels.json", images)
    with pytest.raises(UserError, match=r"images\[1\]: .* resolve to .*images/a.png"):
        load_dataset(tmp_path)


def test_the_split_of_a_label_directory_selects_the_image_directory(tmp_path):
    for name in ("train", "val"):
        write_image(tmp_path / name / "images/a.png")
        write_coco_labels(tmp_path / "annotations" / name / "labels.json", ["a.png"])
    paths = {name: split.images[0].path for name, split in load_dataset(tmp_path).splits.items()}
    assert paths == {name: tmp_path / name / "images/a.png" for name in ("train", "val")}


def test_two_splits_are_not_stripped_to_one_file(tmp_path):
    write_image(tmp_path / "images/a.png")
    for name in ("train", "val"):
        write_coco_labels(tmp_path / f"{name}.json", [f"/old/{name}/a.png"])
    with pytest.raises(UserError, match=r"val.json, .* both it and /old/train/a.png resolve"):
        load_dataset(tmp_path)


def test_broken_symbolic_link_is_reported_as_missing(tmp_path):
    target = write_image(tmp_path / "original.png")
    (tmp_path / "data/images").mkdir(parents=True)
    (tmp_path / "data/images/a.png").symlink_to(target)
    image = {"file_name": "a.png", "width": 64, "height": 48}
    write_coco_labels(tmp_path / "data/labels.json", [image])
    assert load_boxes(tmp_path / "data") == [[1, 2, 4, 6]]
    target.unlink()
    with pytest.raises(UserError, match=r"images\[0\]: a.png does not exist"):
        load_dataset(tmp_path / "data")
