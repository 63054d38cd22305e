import shutil
from pathlib import Path

import pytest

import yolo4
from tests.helpers import build_random_model, write_image, write_text
from tests.training.helpers import have_equal_weights, train_until_interrupted
from yolo4.serialization.safetensors_io import save_weights


def test_resume_rejects_changed_data_and_accepts_moved_data(synthetic_dataset, baseline_run):
    train_until_interrupted(synthetic_dataset, "run", 3)

    def copy_data(name):
        return shutil.copytree(synthetic_dataset, Path(name))

    write_text(copy_data("labels") / "train/labels/00000.txt", "")
    write_image(copy_data("images") / "train/images/00003.jpg", 256, 256)
    write_text(copy_data("val") / "val/labels/00000.txt", "0 0.5 0.5 0.1 0.2")
    for data, split in (("labels", "training"), ("images", "training"), ("val", "validation")):
        with pytest.raises(yolo4.UserError, match=f"{split} images or labels have changed"):
            yolo4.train(resume="run", data=data)
    assert have_equal_weights(baseline_run, yolo4.train(resume="run", data=copy_data("moved")))


@pytest.mark.parametrize("key", ["loss.teacher", "augment.style"])
def test_resume_rejects_a_changed_model_file(synthetic_dataset, key):
    def write_model_file(seed):
        if key == "loss.teacher":
            model = build_random_model("model.width=0.25", classes=["disc", str(seed)])
            save_weights(model, Path("input"))
        else:
            shutil.rmtree("input", ignore_errors=True)
            styles = synthetic_dataset / "val/images"
            overrides = [f"seed={seed}", "device=cpu", "data.size=64"]
            yolo4.stylize(synthetic_dataset, styles, out="input", steps=1, overrides=overrides)

    write_model_file(0)
    train_until_interrupted(synthetic_dataset, "run", 1, f"{key}=input")
    write_model_file(1)
    with pytest.raises(yolo4.UserError, match=f"{key} has changed since the checkpoint"):
        yolo4.train(resume="run")
