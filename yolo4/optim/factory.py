"""Builds an optimizer, and sets its hyperparameters for each step."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from yolo4.config.field_types import is_import_path
from yolo4.models.detection_model import DetectionModel
from yolo4.optim.adamw import AdamW
from yolo4.optim.base import CapturableOptimizer, ParamGroup
from yolo4.optim.muon import Muon
from yolo4.optim.sgd import SGD
from yolo4.optim.user_optimizer import UserOptimizer

StepOptimizer = CapturableOptimizer | UserOptimizer
OPTIMIZERS = {"muon": Muon, "adamw": AdamW, "sgd": SGD}


class OptimizerSettings(NamedTuple):
    name: str  # a key of OPTIMIZERS, or an import path
    peak_lr: float
    momentum: float
    get_weight_decay: Callable[[int], float]  # by step; only muon and adamw follow a change
    backbone_lr_multiplier: float
    adamw_lr_multiplier: float  # with muon, of the parameters that are not hidden weights


class _GroupKey(NamedTuple):
    use_muon: bool
    has_weight_decay: bool
    lr_multiplier: float


def build_optimizer(model: DetectionModel, settings: OptimizerSettings) -> StepOptimizer:
    """Return an optimizer for the trainable parameters of `model`, which is on its device.

    Raises:
        UserError: If a user's optimizer cannot be imported or constructed.
    """
    initial_decay = settings.get_weight_decay(0)
    weight_decay: float | Tensor = initial_decay
    if settings.name in ("muon", "adamw"):  # these read it from the device at each step
        weight_decay = torch.full((), initial_decay, device=next(model.parameters()).device)
    groups: list[ParamGroup] = [
        {
            "params": named_parameters,
            "use_muon": key.use_muon,
            "lr_multiplier": key.lr_multiplier,
            "weight_decay": weight_decay if key.has_weight_decay else 0.0,
        }
        for key, named_parameters in _group_parameters(model, settings).items()
    ]
    if not is_import_path(settings.name):
        return OPTIMIZERS[settings.name](groups, settings.peak_lr, settings.momentum)
    return UserOptimizer(settings.name, groups, settings.peak_lr, settings.momentum)


def set_hyperparameters(optimizer: StepOptimizer, lr: float, weight_decay: float) -> None:
    """Write into the tensors that the optimizer reads, so that a captured step follows them."""
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr).mul_(group["lr_multiplier"])
        else:
            group["lr"] = lr * group["lr_multiplier"]
        if isinstance(group["weight_decay"], Tensor):
            group["weight_decay"].fill_(weight_decay)


def _group_parameters(
    model: DetectionModel, settings: OptimizerSettings
) -> dict[_GroupKey, list[tuple[str, Tensor]]]:
    """Checkpoints of formats 1 and 2 store the optimizer state in the order returned here."""
    hidden_weights = {module.weight for module in model.find_hidden_convolutions().values()}
    backbone_parameters = {
        p for module in model.backbone.get_backbone_modules() for p in module.parameters()
    }
    is_muon = settings.name == "muon"
    groups: dict[_GroupKey, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_hidden_weight = parameter in hidden_weights
        # The filters of a depthwise convolution share no inputs, so they are already orthogonal.
        use_muon = is_muon and is_hidden_weight and parameter.shape[1] > 1
        lr_multiplier = settings.backbone_lr_multiplier if parameter in backbone_parameters else 1.0
        if is_muon and not is_hidden_weight:
            lr_multiplier *= settings.adamw_lr_multiplier
        groups[_GroupKey(use_muon, is_hidden_weight, lr_multiplier)].append((name, parameter))
    return groups
