"""Converts the stored formats of earlier releases to the current ones."""

import re
from pathlib import Path
from typing import Any

import torch

from yolo4.config.loading import flatten_mapping, override_config
from yolo4.config.schema import Config
from yolo4.serialization.safetensors_io import LAST_WEIGHTS_FILE, load_weights

State = dict[str, Any]

# The config keys that each release added, with the JSON values that earlier releases had built in.
# Every new key needs an entry, or the run keys of existing studies change.
_ADDED_KEYS_BY_RELEASE: dict[str, dict[str, Any]] = {
    "0.3.0": {"train.adamw_lr": 1},
    "0.4.0": {
        "augment.rolling_pool": False,
        "augment.transforms": [],
        "data.split_by": "name",
        "model.depthwise": False,
        "model.head.center_decoding": "sigmoid",
        "model.head.kind": "coupled",
        "train.early_stopping": 0,
    },
}
# The defaults that each release changed, with their previous values.
_CHANGED_DEFAULTS_BY_RELEASE: dict[str, dict[str, Any]] = {
    "0.4.0": {"train.cuda_graphs": "off", "train.kernels": "off", "inference.cuda_graphs": "off"},
}
ADDED_CONFIG_KEYS = {
    key: value for values in _ADDED_KEYS_BY_RELEASE.values() for key, value in values.items()
}
DEFAULT_STUDY_RELEASE = "0.3.0"  # the last release that did not record itself in study.json


def is_earlier_release(release: str, other: str) -> bool:
    """Return whether the version `release` precedes `other`. Suffixes such as `rc1` are ignored."""
    return _parse_release(release) < _parse_release(other)


def apply_release_defaults(config: Config, release: str) -> Config:
    """Return a copy of `config` with the values of `release` for keys added or changed since.

    Keys that the user set keep their values, so `config` must come directly from `load_config`.
    """
    defaults = _collect_later_entries(_CHANGED_DEFAULTS_BY_RELEASE, release)
    defaults |= _collect_later_entries(_ADDED_KEYS_BY_RELEASE, release)
    user_values = dict(flatten_mapping(config.model_dump(exclude_unset=True)))
    overrides = {key: value for key, value in defaults.items() if key not in user_values}
    return override_config(config, overrides) if overrides else config


def migrate_pretrained_config(pretrained: Config, config: Config, release: str) -> Config:
    """Return the config of pretrained weights, as `release` merged it into a run's `config`.

    Before 0.4.0, a run kept its `data.size` and `data.resize` instead of those of the weights.
    """
    if is_earlier_release(release, "0.4.0"):
        return pretrained.model_copy(update={"data": config.data})
    return pretrained


def dump_config_for_release(config: Config, release: str) -> dict[str, Any]:
    """Return the nested JSON values of `config` as `release` serialized them, for hashing.

    A key added since is omitted, unless its value differs from the one that was built in.
    """
    values = config.model_dump(mode="json")
    for key, built_in_value in _collect_later_entries(_ADDED_KEYS_BY_RELEASE, release).items():
        *section_names, name = key.split(".")
        section = values
        for section_name in section_names:
            section = section[section_name]
        if section[name] == built_in_value:
            del section[name]
    if is_earlier_release(release, "0.4.0"):  # `cuda_graphs` was a boolean
        for section in (values["train"], values["inference"]):
            if section["cuda_graphs"] != "auto":
                section["cuda_graphs"] = section["cuda_graphs"] == "on"
    return values


def describe_reader_changes(release: str) -> str:
    """Return a sentence on how data is read differently than in `release`, or an empty string."""
    if is_earlier_release(release, "0.4.0"):
        return (
            f"The study was created by yolo4 {release}, which read some data differently: official "
            "VOC boxes are now 1-based, and CHANGELOG.md lists the other changes. Runs on the two "
            "readings are not comparable."
        )
    return ""


def migrate_checkpoint(state: State, version: int, run_directory: Path) -> State:
    """Convert the `state` of a checkpoint of format `version` to the current format."""
    if version < 2:
        state = _migrate_version_1(state, run_directory)
    if version < 3:
        state = _migrate_version_2(state)
    return state


def migrate_optimizer_state(step_state: State, optimizer: torch.optim.Optimizer) -> State:
    """Key the optimizer state by parameter name. Formats 1 and 2 store it in parameter order."""
    if not isinstance(step_state["optimizer"], list):
        return step_state
    state_by_name: dict[str, State] = {}
    for group, group_state in zip(optimizer.param_groups, step_state["optimizer"], strict=True):
        for key, tensors in group_state.items():
            for name, tensor in zip(group["param_names"], tensors, strict=True):
                state_by_name.setdefault(name, {})["step" if key == "steps" else key] = tensor
    return step_state | {"optimizer": state_by_name}


def _parse_release(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]


def _collect_later_entries(table: dict[str, dict[str, Any]], release: str) -> dict[str, Any]:
    """Merge the entries of the releases after `release`. The earliest entry of a key wins."""
    entries: dict[str, Any] = {}
    for later_release, values in table.items():
        if is_earlier_release(release, later_release):
            entries = values | entries
    return entries


def _migrate_version_1(state: State, run_directory: Path) -> State:
    """Convert format 1, which has separate loss sums, and the classes only in the weights file."""
    unlogged_steps = state["step"] - (state["history"][-1]["step"] if state["history"] else 0)
    running_loss_sums = torch.cat([state.pop("losses"), torch.tensor([unlogged_steps])])
    state["learner"]["counters"] = [running_loss_sums, torch.zeros(()), torch.ones(())]
    weights_path = run_directory / LAST_WEIGHTS_FILE
    classes = load_weights(weights_path).classes if weights_path.exists() else []
    return state | {"images": None, "classes": classes}


def _migrate_version_2(state: State) -> State:
    learner = state.pop("learner")
    counter_names = ("running_loss_sums", "consecutive_nonfinite_steps", "loss_scale")
    step_state = {
        "model": learner["network"],
        "ema": learner["average"],
        "optimizer": learner["optimizer"],
        "counters": dict(zip(counter_names, learner["counters"], strict=True)),
    }
    return state | {"train_step": step_state, "compiled_on_cpu": False, "trained_images": ""}
