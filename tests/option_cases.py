"""A non-default value of each option in the schema, with the settings that it needs to act.

The tests and `tools/benchmark.py switches` both iterate over these cases, so they cover a new
choice as soon as it is in the schema.
"""

from typing import NamedTuple

from yolo4 import options
from yolo4.config.options import OptionInfo

INCLUDED_PREFIXES = ("augment.", "model.", "loss.", "drop.", "train.", "nms.", "data.resize")
EXCLUDED_KEYS = (
    *("train.epochs", "train.minutes", "train.validation_share"),
    *("train.cuda_graphs", "train.kernels", "train.sync_bn", "train.compile"),
    *("train.weights", "train.weights_cfg", "train.weights_names", "train.freeze"),
    *("train.early_stopping", "train.loggers", "augment.transforms"),
    *("model.layers", "model.backbone.name", "model.backbone.pretrained"),
)
# TEACHER and STYLE are placeholders for paths: see `fill_placeholders`.
REQUIREMENTS = {
    "augment.mixup_beta": "augment.mixup=1",
    "augment.style_share": "augment.style=STYLE",
    "model.depth": "model.backbone.kind=cspdarknet model.width=0.25",
    "model.backbone.kind": "model.width=0.25",
    "loss.uncertainty_weight": "model.head.uncertainty=kl",
    "loss.focal_alpha": "loss.focal=on",
    "loss.teacher_weight": "loss.teacher=TEACHER",
    "loss.assign.iou_threshold": "loss.assign.kind=iou_threshold",
    "loss.assign.ignore_iou": "loss.assign.kind=best_anchor",
    "loss.assign.max_ratio": "loss.assign.kind=size_ratio",
    "drop.block_size": "drop.dropblock=on",
    "train.cmbn": "train.accumulate=2 train.batch=4",
    "train.dynamic_batch": "train.random_shapes=on",
    "nms.sigma": "nms.kind=soft_gaussian",
}
# The values of the options for which neither `on` nor half of the default is suitable.
TECHNIQUE_VALUES = {
    "augment.mosaic": "off",
    "augment.rolling_pool": "off",
    "augment.crop": "0.2",
    "augment.rotate": "10",
    "augment.noise": "0.1",
    "augment.albumentations": "[CLAHE, Perspective]",
    "augment.style": "STYLE",
    "model.head.anchors": "[[[12,16],[19,36],[40,28]],"  # COCO's, instead of fitted ones
    "[[36,75],[76,55],[72,146]],[[142,110],[192,243],[459,401]]]",
    "model.head.xy_scale": "1",
    "loss.teacher": "TEACHER",
}
HYPERPARAMETER_VALUES = {
    "augment.closing": "0.5",
    "train.start_size": "0.5",
    "train.lr": "0.001",
    "train.adamw_lr": "1",
    "train.weight_decay": "0",
    "train.accumulate": "2",
    "train.clip": "0.01",
    "nms.score": "0.5",
}


class OptionCase(NamedTuple):
    setting: str  # key=value
    requirements: tuple[str, ...]  # other key=value settings that it needs to have an effect
    is_hyperparameter: bool  # it tunes a technique, instead of enabling or selecting one

    @property
    def key(self) -> str:
        return self.setting.partition("=")[0]


def list_option_cases() -> list[OptionCase]:
    """Return the cases of all options, in the schema's order."""
    cases = []
    for option in options():
        if not option.key.startswith(INCLUDED_PREFIXES) or option.key in EXCLUDED_KEYS:
            continue
        requirements = tuple(REQUIREMENTS.get(option.key, "").split())
        values, is_hyperparameter = _choose_values(option)
        for value in values:
            cases.append(OptionCase(f"{option.key}={value}", requirements, is_hyperparameter))
    return cases


def fill_placeholders(settings: tuple[str, ...], teacher: object, style: object) -> list[str]:
    """Return `settings` with TEACHER and STYLE replaced by the paths `teacher` and `style`."""
    return [
        setting.replace("TEACHER", str(teacher)).replace("STYLE", str(style))
        for setting in settings
    ]


def _choose_values(option: OptionInfo) -> tuple[list[str], bool]:
    """Return the values to test, and whether the option is a hyperparameter."""
    if option.key in TECHNIQUE_VALUES:
        return [TECHNIQUE_VALUES[option.key]], False
    if option.key in HYPERPARAMETER_VALUES:
        return [HYPERPARAMETER_VALUES[option.key]], True
    if " | " in option.expects:
        built_ins = option.expects.removesuffix(", or an import path").split(" | ")
        choices = [choice for choice in built_ins if choice != option.default]
        return choices, option.key == "train.precision"
    if float(option.default) == 0:
        return ["on"], False
    if "." in option.default:
        return [f"{float(option.default) / 2:g}"], True
    return [str(int(option.default) // 2)], True
