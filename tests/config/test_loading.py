import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import write_text
from yolo4 import UserError, options
from yolo4.config.loading import dump_config, list_recipe_names, load_config
from yolo4.config.schema import Config


@pytest.mark.parametrize("recipe", list_recipe_names())
def test_dump_and_load_round_trip(recipe, tmp_path):
    config = load_config(recipe, ["data.size=640x384", "train.lr=1e-5", "data.cache=off"])
    assert load_config(write_text(tmp_path / "config.yaml", dump_config(config))) == config


def test_precedence_is_overrides_then_file_then_base_file(tmp_path):
    write_text(tmp_path / "base/a.yaml", "extends: yolov4-tiny\ntrain: {batch: 2, epochs: 3}")
    child = write_text(tmp_path / "b.yaml", "extends: base/a.yaml\ntrain:\n  epochs: 4\nseed: 1")
    config = load_config(child, ["seed=9"])
    assert (config.train.batch, config.train.epochs, config.seed) == (2, 4, 9)
    assert config.model.backbone.kind == "tiny"


def test_file_can_extend_the_recipe_with_the_same_name(tmp_path):
    path = write_text(tmp_path / "demo.yaml", "extends: demo.yaml\nseed: 3")
    assert load_config(path).data.generate > 0


def test_scalars_are_typed_by_the_schema_instead_of_by_yaml(tmp_path):
    lines = ["train:", "  lr: 1e-3", "  compile: off", "augment: {mosaic: off, mixup: on}", "nms:"]
    text = "\ufeff" + "\r\n".join(lines)
    config = load_config(write_text(tmp_path / "a.yaml", text), ["model.neck.context=off"])
    assert (config.train.lr, config.train.compile) == (0.001, "off")
    assert (config.augment.mosaic, config.augment.mixup) == (0, 1)
    assert config.model.neck.context == "none"


@pytest.mark.parametrize("size", ["640x384", "640,384", "[640, 384]"])
def test_rectangular_size_is_parsed_as_width_then_height(size):
    assert load_config("small", [f"data.size={size}"]).data.input_size == (640, 384)


def test_python_overrides_may_be_dotted_or_nested():
    config = load_config("small", {"train.epochs": 3, "nms": {"iou": 0.5}, "train.compile": False})
    assert (config.train.epochs, config.nms.iou, config.train.compile) == (3, 0.5, "off")


def test_data_path_is_relative_to_the_config_file(tmp_path):
    path = write_text(tmp_path / "configs/a.yaml", "data: {path: pets}")
    assert load_config(path).data.path == str(tmp_path / "configs/pets")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrain:\n  epocs: 3", r"line 3: unknown key train.epocs.*train.epochs\?"),
        ("epochs: 3", r"line 1: unknown key epochs.*train.epochs\?"),
        ("train:\n  batch: 0", r"line 2: train.batch is '0'; expected an integer >= 1"),
        ("train: {lr: .nan}", "train.lr is"),
        ("train: {lr: inf}", "train.lr is"),
        ("data: {size: 300}", "multiple of 32"),
        ("loss: {box: cio}", r"expected ciou \| diou"),
        ("train: 3", "train is a section"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("train:\n\tepochs: 3", "line 2: not valid YAML"),
        ("- seed", "expected lines of `key: value`"),
        ("extends: smal", r"line 1: smal is neither.*Did you mean small\?"),
        ("extends: b.yaml", "cycle"),
        ("a: &a [*a]", "exceeds the limit"),
        pytest.param("a: " + "[" * 5000, "exceeds the limit", id="deep nesting"),
        ("extends: yolov4\nmodel: {backbone: {kind: tiny}}", "anchors has 3 levels"),
    ],
)
def test_errors_name_the_location_and_the_cause(text, message, tmp_path):
    write_text(tmp_path / "b.yaml", "extends: a.yaml")
    with pytest.raises(UserError, match=message):
        load_config(write_text(tmp_path / "a.yaml", text))


@given(
    st.sampled_from([option.key for option in options()]),
    st.text("0123456789.-e[]{},: xon&*", max_size=12),
)
def test_any_override_gives_a_config_or_a_user_error(key, value):
    with contextlib.suppress(UserError):
        assert isinstance(load_config("small", [f"{key}={value}"]), Config)


def test_flip_on_means_probability_one_half():
    augment = load_config("small", ["augment.flip=on", "augment.flip_vertical=on"]).augment
    assert augment.flip == augment.flip_vertical == 0.5
