import json

from PIL import Image

from tests.data.helpers import (
    LABEL_LINE,
    LABEL_LINE_BOXES,
    count_images_and_boxes,
    count_issues,
    list_issue_examples,
    load_boxes,
    write_coco_labels,
    write_voc,
    write_yolo_sample,
)
from tests.helpers import write_image, write_text
from yolo4.data.load import load_dataset


def test_label_studio_notes_file_is_reported(tmp_path):
    write_text(write_yolo_sample(tmp_path) / "classes.txt", "cat\ndog\n")
    notes = write_text(tmp_path / "notes.json", json.dumps({"categories": [{"id": 0}], "info": {}}))
    assert load_boxes(tmp_path) == LABEL_LINE_BOXES
    assert list_issue_examples(tmp_path, "unused_file") == [str(notes)]


def test_a_voc_set_beside_a_coco_set_is_reported(tmp_path):
    write_voc(tmp_path / "first", [[(0, 1, 1, 9, 9)]] * 2)
    write_image(tmp_path / "second/a.png")
    write_coco_labels(tmp_path / "second/labels.json", ["a.png"])
    assert count_images_and_boxes(load_dataset(tmp_path)) == {"train": (1, 1)}
    assert {"unused_labels": 2, "unused_image": 2}.items() <= count_issues(tmp_path).items()


def test_later_pages_and_unsupported_formats_are_reported(tmp_path):
    page = Image.new("RGB", (64, 48))
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    page.save(tmp_path / "b.tif")
    write_text(tmp_path / "c.HEIC", "")
    write_text(tmp_path / "a.txt", LABEL_LINE)
    config_file = write_text(tmp_path / "data.yaml", "train: .\nnc: 2")
    for source in (tmp_path, config_file):
        assert {"multi_frame_image": 1, "unsupported_image": 1}.items() <= count_issues(
            source
        ).items()
