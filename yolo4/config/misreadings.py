"""Rejects values that are valid, but show that a key was mistaken for a better-known one.

These checks are not in the schema, because stored runs with such values must still resume.
"""

from yolo4.config.schema import Config
from yolo4.errors import UserError

MIN_LR_MULTIPLIERS = {"backbone_lr": 0.01, "adamw_lr": 0.05}
MIN_TYPICAL_EMA_DECAY = 0.9


def check_misread_values(config: Config) -> None:
    """Raise a UserError for a multiplier given as a learning rate, or a horizon as a decay."""
    for name, minimum in MIN_LR_MULTIPLIERS.items():
        value = getattr(config.train, name)
        if value != "auto" and value < minimum:
            raise UserError(
                f"train.{name} is {value:g}, which looks like a learning rate. It is a multiplier "
                f"of train.lr; expected {minimum:g} or more, such as 0.1."
            )
    if MIN_TYPICAL_EMA_DECAY <= config.train.ema < 1:
        raise UserError(
            f"train.ema is {config.train.ema:g}, which looks like a decay. It is the EMA horizon "
            "as a fraction of the steps so far, such as 0.05."
        )
