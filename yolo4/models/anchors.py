"""Resolves `model.head.anchors=auto`."""

from yolo4.config.loading import override_config
from yolo4.config.schema import Config
from yolo4.data.anchors import fit_anchors
from yolo4.data.dataset import DatasetSplit
from yolo4.models.factory import count_anchor_levels


def resolve_anchors(config: Config, split: DatasetSplit) -> Config:
    """Return `config` with anchors fitted to `split`, unless it has its own or needs none."""
    if config.model.head.anchors != "auto":
        return config
    level_count = count_anchor_levels(config.model)
    if not level_count:
        return config
    anchors = fit_anchors(split, config.data, level_count)
    return override_config(config, {"model.head.anchors": anchors})
