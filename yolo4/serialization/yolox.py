"""YOLOX checkpoints (.pth), converted to the equivalent model of our own layers."""

import re
from pathlib import Path

import torch
from torch import Tensor

from yolo4.config.loading import load_config
from yolo4.config.schema import Config
from yolo4.data.classes import get_default_category_ids
from yolo4.errors import UserError, summarize_error
from yolo4.models.factory import build_model
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.names_file import load_class_names

State = dict[str, Tensor]
SOURCE_BATCH_NORM_EPS, BATCH_NORM_EPS = 1e-3, 1e-5
STEM_KEY, CLASS_BIAS_KEY = "backbone.backbone.stem.conv.conv.weight", "head.cls_preds.0.bias"
RECIPES_BY_STEM_CHANNELS = {
    16: "yolox-nano",
    24: "yolox-tiny",
    32: "yolox-s",
    48: "yolox-m",
    64: "yolox-l",
    80: "yolox-x",
}
# Applied in order to each of YOLOX's keys.
KEY_SUBSTITUTIONS = [
    (r"^backbone\.backbone\.stem\.conv", "backbone.stem"),
    (r"^backbone\.backbone\.dark5\.0", "backbone.stages.3.down.0"),
    (r"^backbone\.backbone\.dark5\.1\.conv1", "backbone.stages.3.down.1"),
    (r"^backbone\.backbone\.dark5\.1\.conv2", "backbone.stages.3.down.3"),
    (r"^backbone\.backbone\.dark5\.2", "backbone.stages.3"),
    *(
        substitution
        for index in range(3)
        for substitution in (
            (rf"^backbone\.backbone\.dark{index + 2}\.0", f"backbone.stages.{index}.down"),
            (rf"^backbone\.backbone\.dark{index + 2}\.1", f"backbone.stages.{index}"),
        )
    ),
    (r"^backbone\.reduce_conv1", "neck.reduce.0"),
    (r"^backbone\.lateral_conv0", "neck.reduce.1"),
    (r"^backbone\.C3_p3", "neck.top_down.0"),
    (r"^backbone\.C3_p4", "neck.top_down.1"),
    (r"^backbone\.bu_conv2", "neck.down.0"),
    (r"^backbone\.bu_conv1", "neck.down.1"),
    (r"^backbone\.C3_n3", "neck.bottom_up.0"),
    (r"^backbone\.C3_n4", "neck.bottom_up.1"),
    (r"(stages\.[012])\.m\.(\d+)", r"\1.m.blocks.\2.branch"),  # these bottlenecks are residual
    (r"\.m\.(.+)\.conv1", r".main.1.\1.0"),
    (r"\.m\.(.+)\.conv2", r".main.1.\1.1"),
    (r"\.conv1\.", ".main.0."),
    (r"\.conv2\.", ".bypass."),
    (r"\.conv3\.", ".merge."),
    (r"^head\.stems\.(\d)", r"head.levels.\1.stem"),
    (r"^head\.reg_convs\.(\d)", r"head.levels.\1.box_branch"),
    (r"^head\.cls_convs\.(\d)", r"head.levels.\1.class_branch"),
    (r"^head\.reg_preds\.(\d)", r"head.levels.\1.outputs.box_logits"),
    (r"^head\.obj_preds\.(\d)", r"head.levels.\1.outputs.objectness_logits"),
    (r"^head\.cls_preds\.(\d)", r"head.levels.\1.outputs.class_logits"),
    (r"\.dconv\.", ".0."),
    (r"\.pconv\.", ".1."),
    (r"\.bn\.", ".norm."),
]
SPP_OUTPUT_KEY = "backbone.stages.3.down.3.conv.weight"


def load_yolox(path: Path, names: Path | None) -> ModelBundle:
    """Return the model in a checkpoint of any of YOLOX's six sizes, with any number of classes.

    Only tensors and plain values are unpickled, so no code in the file runs.

    Raises:
        UserError: If the file is not such a checkpoint.
    """
    source_state = _read_state(path)
    config = _infer_config(path, source_state)
    class_count = len(source_state[CLASS_BIAS_KEY])
    model = build_model(config.model, class_count)
    try:
        model.load_state_dict(_convert_state(source_state))
    except (RuntimeError, KeyError) as error:
        raise UserError(
            f"{path} is not a standard YOLOX model: {summarize_error(error)}."
        ) from None
    classes = load_class_names(path, names, class_count)
    return ModelBundle(model.eval(), config, classes, list(get_default_category_ids(classes)))


def _read_state(path: Path) -> State:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # the unpickler's errors share no base class
        raise UserError(
            f"{path} is corrupt, or holds Python objects that could run code when loaded. "
            "Expected a YOLOX checkpoint, with only tensors and plain values."
        ) from None
    state = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or not {STEM_KEY, CLASS_BIAS_KEY} <= state.keys():
        raise UserError(f"{path} is not a YOLOX checkpoint: it has no tensor {STEM_KEY}.")
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or not tensor.isfinite().all():
            raise UserError(f"{path}: {key} is not a tensor of finite values.")
    return state


def _infer_config(path: Path, state: State) -> Config:
    stem_channels = len(state[STEM_KEY])
    if stem_channels not in RECIPES_BY_STEM_CHANNELS:
        raise UserError(
            f"{path} has {stem_channels} stem channels; expected one of YOLOX's sizes: "
            f"{', '.join(map(str, RECIPES_BY_STEM_CHANNELS))}."
        )
    is_depthwise = any(".dconv." in key for key in state)
    overrides = {"model.depthwise": is_depthwise, "train.weights": None}
    return load_config(RECIPES_BY_STEM_CHANNELS[stem_channels], overrides)


def _convert_state(source_state: State) -> State:
    state = {}
    for key, tensor in source_state.items():
        for pattern, replacement in KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor.double() if tensor.is_floating_point() else tensor
    state["backbone.stem.conv.weight"] = _convert_focus_weight(state["backbone.stem.conv.weight"])
    # YOLOX concatenates the pools of SPP from the smallest to the largest, and we the reverse.
    state[SPP_OUTPUT_KEY] = torch.cat(state[SPP_OUTPUT_KEY].chunk(4, 1)[::-1], 1)
    for key in state:
        if key.endswith(".norm.running_var"):
            _normalize_filters(state, key.removesuffix("norm.running_var"))
    return state


def _convert_focus_weight(weight: Tensor) -> Tensor:
    """Return the 6×6 weight for RGB in 0..1, from Focus's [C, 12, 3, 3] for BGR in 0..255."""
    weight = weight.unflatten(1, (2, 2, 3))  # [C, column offset, row offset, color, 3, 3]
    return 255 * weight.permute(0, 3, 4, 2, 5, 1).reshape(-1, 3, 6, 6).flip(1)


def _normalize_filters(state: State, prefix: str) -> None:
    """Scale each filter of a block to unit norm, and adjust its BN so that the output is the same.

    BN cancels a filter's scale, but that scale divides the filter's effective learning rate.
    """
    weight, variance = state[f"{prefix}conv.weight"], state[f"{prefix}norm.running_var"]
    norms = weight.flatten(1).norm(dim=1)
    norms = torch.where(norms > 0, norms, 1)
    scaled_variance = variance / norms.square()
    std_ratio = ((scaled_variance + BATCH_NORM_EPS) / (variance + SOURCE_BATCH_NORM_EPS)).sqrt()
    state[f"{prefix}conv.weight"] = weight / norms.view(-1, 1, 1, 1)
    state[f"{prefix}norm.running_mean"] = state[f"{prefix}norm.running_mean"] / norms
    state[f"{prefix}norm.running_var"] = scaled_variance
    state[f"{prefix}norm.weight"] = state[f"{prefix}norm.weight"] * norms * std_ratio
