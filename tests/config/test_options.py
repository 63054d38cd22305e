import pytest

from yolo4 import UserError, options
from yolo4.config.loading import load_config
from yolo4.config.schema import Config


@pytest.mark.parametrize(
    ("key", "term"),
    [
        ("augment.closing", "close mosaic"),
        ("augment.closing", "no-augmentation phase"),
        ("augment.mosaic", "probability"),
        ("augment.style_share", "probability"),
        ("data.val_fraction", "fraction"),
        ("drop.droppath", "stochastic depth"),
        ("inference.flip", "test-time augmentation"),
        ("loss.assign.kind", "label assigner"),
        ("loss.teacher", "knowledge distillation"),
        ("nms.iou", "iou threshold"),
        ("nms.score", "confidence threshold"),
        ("train.accumulate", "gradient accumulation"),
        ("train.adamw_lr", "learning rate multiplier"),
        ("train.backbone_lr", "learning rate multiplier"),
        ("train.batch", "batch size"),
        ("train.clip", "maximum gradient norm"),
        ("train.ema", "ema horizon"),
        ("train.precision", "mixed precision"),
        ("train.random_shapes", "multi-scale training"),
        ("train.start_size", "progressive resizing"),
        ("train.validation_share", "fraction"),
        ("train.weights", "fine-tuning"),
    ],
)
def test_help_text_contains_the_standard_term(key, term):
    (option,) = options(key)
    assert term in option.meaning.lower()


def test_help_text_is_one_line():
    assert not [option.key for option in options() if "\n" in option.meaning]


def test_numeric_options_state_their_type_and_bounds():
    assert options("train.batch")[0].expects == "an integer >= 1 and <= 4096"
    assert options("train.lr")[0].expects == "auto, or a number > 0"


def test_listed_defaults_parse_to_the_default_config():
    overrides = [f"{option.key}={option.default}" for option in options()]
    assert load_config("small", overrides) == Config()


def test_options_are_filtered_by_section():
    assert {option.key.rpartition(".")[0] for option in options("model.head")} == {"model.head"}
    with pytest.raises(UserError, match="Did you mean train"):
        options("trian")
