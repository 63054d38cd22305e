"""Translates the training keys of a Darknet .cfg into config values."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

MAX_RANDOM_SHAPES = 1.0


def _convert_jitter_factor(factor: float) -> float:
    """Return x such that yolo4's range 1 ± x approximates Darknet's 1 / factor to factor."""
    return min(1, max(factor, 1 / factor) - 1) if factor else 0


def _convert_random(value: float) -> float:
    return min(MAX_RANDOM_SHAPES, 0.4 if value == 1 else _convert_jitter_factor(value))


def _convert_flag(value: float) -> float:
    """Return a probability. Darknet applies an enabled augmentation to half of the images."""
    return 0.5 if value else 0.0


# Darknet key -> (config key, value converter)
_CONVERSIONS: dict[str, tuple[str, Callable[[float], Any]]] = {
    "flip": ("augment.flip", _convert_flag),
    "mosaic": ("augment.mosaic", _convert_flag),
    "mixup": ("augment.mixup", _convert_flag),
    "blur": ("augment.blur", lambda value: 1 / 3 if value else 0.0),
    "gaussian_noise": ("augment.noise", lambda value: value / 255),
    "hue": ("augment.hue", lambda value: min(0.5, value)),
    "saturation": ("augment.saturation", _convert_jitter_factor),
    "exposure": ("augment.brightness", _convert_jitter_factor),
    "jitter": ("augment.crop", lambda value: min(0.45, value)),
    "resize": ("augment.scale", _convert_jitter_factor),
    "random": ("train.random_shapes", _convert_random),
    "label_smooth_eps": ("loss.label_smoothing", float),
}
_MODEL_KEYS = {
    *("width", "height", "channels", "letter_box"),
    *("mask", "anchors", "classes", "num", "scale_x_y", "new_coords"),
}


class TrainingKeys(NamedTuple):
    settings: dict[str, Any]  # by dotted key
    unused_keys: list[str]


def convert_training_keys(options: Mapping[str, str]) -> TrainingKeys:
    """Convert the `options` of [net] and, as in Darknet, of the last [yolo] section.

    Raises:
        ValueError: If a converted option is not a number.
    """
    remaining = {key: value for key, value in options.items() if key not in _MODEL_KEYS}

    def pop_number(key: str, default: str = "") -> float:
        text = remaining.pop(key, default)
        try:
            return float(text.partition("#")[0])
        except ValueError:
            raise ValueError(f"{key}={text}: expected a number") from None

    settings = {
        config_key: convert(pop_number(key))
        for key, (config_key, convert) in _CONVERSIONS.items()
        if key in remaining
    }
    batch_size = pop_number("batch", "1")
    subdivisions = max(1, pop_number("subdivisions", "1"))
    if batch_size > 1:  # batch=1 is the convention for inference
        settings["train.batch"] = max(1, int(batch_size // subdivisions))
        settings["train.accumulate"] = int(subdivisions)
    return TrainingKeys(settings, list(remaining))
