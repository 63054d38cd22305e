import json
import shutil
from pathlib import Path

import pytest

import yolo4
from tests.helpers import train_small_model, write_text
from yolo4.serialization.darknet_metadata import COMMENT_PREFIX, read_trained_images


def list_scored_images(model, directory):
    yolo4.evaluate(model, "data", out=directory)
    return json.loads(Path(directory, "labels.json").read_text())["images"]


def test_export_keeps_validation_split_of_unsplit_data(synthetic_dataset):
    shutil.copytree(synthetic_dataset / "train", "data")
    write_text(Path("data/classes.txt"), "disc\nsquare\ntriangle\n")
    run = train_small_model("data", "run", "data.split_seed=7")
    weights_path = yolo4.export(run, "darknet", "model")
    assert list_scored_images(weights_path, "exported") == list_scored_images(run, "source")

    # Release 0.3.0 wrote the same file without the comment.
    cfg_path = Path("model.cfg")
    cfg_path.write_text(cfg_path.read_text().partition(COMMENT_PREFIX)[0])
    with pytest.raises(yolo4.UserError, match=r"data\.split_by=name"):
        yolo4.evaluate(weights_path, "data")


def test_cfg_of_another_program_lists_no_images():
    assert read_trained_images(write_text(Path("model.cfg"), "[net]\nbatch=64\n")) == b""


def test_corrupt_comment_is_rejected():
    with pytest.raises(yolo4.UserError, match=r"model\.cfg.*corrupt"):
        read_trained_images(write_text(Path("model.cfg"), f"[net]\n{COMMENT_PREFIX}abcde\n"))
