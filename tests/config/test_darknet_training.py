from pathlib import Path

import pytest

import yolo4
from tests.helpers import write_text
from yolo4.config.darknet_training import convert_training_keys
from yolo4.config.loading import load_config
from yolo4.log import log_warning_once

CFG = """
[net]
batch=64
subdivisions=16
width=64
height=64
flip=0
saturation = 1.5
hue=.1
learning_rate=0.001
[maxpool]
size=32
stride=32
[convolutional]
filters=8
activation=linear
[yolo]
mask=0
anchors=10,10
classes=3
jitter=.3
ignore_thresh=.7
"""


def test_cfg_training_keys_are_used_or_listed(capsys):
    log_warning_once.cache_clear()
    config = load_config(write_text(Path("digits.cfg"), CFG), ["augment.hue=0.2"])
    augment = config.augment
    assert (augment.flip, augment.saturation, augment.crop, augment.hue) == (0, 0.5, 0.3, 0.2)
    assert (config.train.batch, config.train.accumulate) == (4, 16)
    assert capsys.readouterr().err.endswith("are not used: ignore_thresh, learning_rate.\n")
    with pytest.raises(yolo4.UserError, match=r"digits\.cfg: flip=no: expected a number"):
        load_config(write_text(Path("digits.cfg"), CFG.replace("flip=0", "flip=no")))


def test_cfg_for_inference_keeps_the_default_batch_size():
    assert convert_training_keys({"batch": "1", "subdivisions": "1"}) == ({}, [])
