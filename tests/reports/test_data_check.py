import json
import shutil

import numpy as np
import pytest

import yolo4
from tests.helpers import run_command, write_image, write_text
from yolo4.visualization import fonts
from yolo4.visualization.drawing import draw_boxes

CLASS_NAME = "<script>猫"


@pytest.fixture
def data_with_issues(synthetic_dataset, tmp_path):
    data = shutil.copytree(synthetic_dataset, tmp_path / "data")
    images = data / "train/images"
    labels = data / "train/labels"
    write_text(
        data / "data.yaml", f"train: train/images\nval: val/images\nnames: [{CLASS_NAME}, b, c, d]"
    )
    write_text(
        labels / "00000.txt", "0 .5 .5 .2 .2\n" * 2 + "0 .99 .5 .1 .1\n0 .5 .5 0 .1\n0 1.1 .5 .3 .1"
    )
    write_text(labels / "orphan.txt", "0 .5 .5 .2 .2")
    write_image(images / "unlabeled.png")
    shutil.copy(images / "00003.jpg", data / "val/images/00000.jpg")
    return data


def test_warnings_are_counted_and_leave_the_data_usable(data_with_issues, tmp_path):
    process = run_command("check", data_with_issues, "--json", "--out", tmp_path / "out")
    report = json.loads(process.stdout)
    assert process.returncode == 0 and report["classes"] == [CLASS_NAME, "b", "c", "d"]
    label_count = sum(
        len(file.read_text().splitlines()) for file in data_with_issues.glob("train/labels/0*.txt")
    )
    assert report["splits"]["train"] == {"images": 21, "boxes": label_count - 2}
    expected_kinds = [
        "shared_image",
        "stray_label",
        "unlabeled",
        "empty_box",
        "repeated_box",
        "far_box",
    ]
    expected_kinds += ["untrained_class", "clipped_box", "unscored_class"]
    assert {p["kind"]: p["count"] for p in report["problems"]} == dict.fromkeys(expected_kinds, 1)
    html = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script>" not in html and "&lt;script&gt;猫</text>" in html and "://" not in html


def test_check_lists_all_errors_and_training_raises_the_first(data_with_issues):
    write_text(data_with_issues / "train/labels/00001.txt", "9 .5 .5 .1 .1\n0 100 100 20 20")
    truncated_image = data_with_issues / "val/images/00002.jpg"
    truncated_image.write_bytes(truncated_image.read_bytes()[:1000])
    process = run_command("check", data_with_issues)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    for text in (
        "00001.txt, line 1: class 9",
        "line 2: coordinates",
        "00002.jpg: the image is corrupt",
    ):
        assert text in process.stdout
    with pytest.raises(
        yolo4.UserError, match=r"00001.txt, line 1: .*`yolo4 check .*` shows 1 more"
    ):
        yolo4.train("small", data_with_issues)


def test_unreadable_data_is_reported_as_an_issue(tmp_path):
    report = yolo4.check(tmp_path / "missing", out=tmp_path / "out")
    assert not report.usable and report.to_json()["problems"][0]["kind"] == "unreadable"


def test_non_latin_captions_use_a_matching_font_or_the_class_index(monkeypatch):
    def render_caption(caption):
        image = np.zeros((64, 200, 3), np.uint8)
        return draw_boxes(image, np.array([[5.0, 30, 60, 60]]), [3], [caption]).tobytes()

    assert render_caption("кошка 0.90") != render_caption("кашко 0.90")
    monkeypatch.setattr(fonts, "_find_font_path", lambda _: None)
    assert render_caption("big 猫 0.90") == render_caption("class 3 0.90")
