"""Annotated field types of the schema, with parsers for their command-line spellings."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

STRIDE = 32  # of the coarsest pyramid level; the input's width and height are multiples of it
MAX_SIDE = 8192
IMPORT_PATH_PATTERN = r"^[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*$"  # package.module:Name
_ON_SPELLINGS = ("on", "true", "yes")
_OFF_SPELLINGS = ("off", "false", "no", "none", "null", "~")


def is_import_path(name: str) -> bool:
    return re.fullmatch(IMPORT_PATH_PATTERN, name) is not None


def is_off(text: str) -> bool:
    """Return whether `text` is a spelling of off, such as `false` or `none`."""
    return text.lower() in _OFF_SPELLINGS


def make_on_off_validator(on: Any, off: Any) -> BeforeValidator:
    """Return a validator that replaces the spellings of on and off by `on` and `off`."""
    replacements = dict.fromkeys(_ON_SPELLINGS, on) | dict.fromkeys(_OFF_SPELLINGS, off)
    return BeforeValidator(lambda value: replacements.get(str(value).lower(), value))


def _describe_values(description: str) -> WithJsonSchema:
    """Return an annotation that sets `OptionInfo.expects` for a type."""
    return WithJsonSchema({"expects": description})


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    sides = re.split(r"\s*[x×,]\s*", value.lower())
    return sides if len(sides) == 2 else value


def _parse_number_list(value: Any) -> Any:
    return str(value).split(",") if isinstance(value, str | int | float) else value


def _parse_name_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [] if is_off(value) else [name.strip() for name in value.split(",")]


def _parse_devices(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [str(part).strip() for part in parts]
    gpus = [name.removeprefix("cuda:") for name in names if name != "cpu"]
    if len(set(gpus)) < len(gpus):
        raise ValueError("a GPU is given twice")
    return ",".join(names)


def _infer_types(value: Any) -> Any:
    """Convert strings to the literals that they spell. Albumentations' arguments have no schema."""
    if isinstance(value, dict):
        return {key: _infer_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_infer_types(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    literals = {"true": True, "false": False, "null": None, "none": None}
    return literals.get(value.lower(), value)


def _parse_transforms(value: Any) -> Any:
    """Normalize a list of names and {name: arguments} mappings to a list of such mappings."""
    if isinstance(value, str):
        value = [] if is_off(value) else [value]
    if not isinstance(value, list | tuple):
        return value
    transforms = (item if isinstance(item, dict) else {str(item): {}} for item in value)
    return [
        {name: _infer_types(arguments or {}) for name, arguments in transform.items()}
        for transform in transforms
    ]


OffIsZero = make_on_off_validator(on="on", off=0)
OffIsNone = make_on_off_validator(on="on", off=None)
OffIsNoneLiteral = make_on_off_validator(on="on", off="none")

Auto = Literal["auto"]
ImportPath = Annotated[str, Field(pattern=IMPORT_PATH_PATTERN), _describe_values("an import path")]
AutoOnOff = Annotated[Literal["auto", "on", "off"], make_on_off_validator(on="on", off="off")]
Probability = Annotated[float, Field(ge=0, le=1), make_on_off_validator(on=1, off=0)]
# on is 0.5, because flipping every image adds no variation.
FlipProbability = Annotated[float, Field(ge=0, le=1), make_on_off_validator(on=0.5, off=0)]
Fraction = Annotated[float, Field(ge=0, le=1), OffIsZero]
NonNegativeFloat = Annotated[float, Field(ge=0), OffIsZero]
PositiveFloat = Annotated[float, Field(gt=0)]
PositiveInt = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
DropProbability = Annotated[float, Field(ge=0, le=0.9), make_on_off_validator(on=0.1, off=0)]
Activation = Annotated[
    Literal["silu", "hard_swish", "mish", "leaky", "relu", "prelu", "relu6", "selu", "sigmoid"]
    | ImportPath,
    BeforeValidator(lambda name: "silu" if name == "swish" else name),
]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

Device = Annotated[
    str,
    Field(pattern=r"^(auto|cuda|cpu(,cpu)*|(cuda:)?\d{1,2}(,(cuda:)?\d{1,2})*)$"),
    BeforeValidator(_parse_devices),
    _describe_values("auto, cpu, cuda, cuda:N, N, or a list of different GPUs such as 0,1,2,3"),
]

_Side = Annotated[int, Field(ge=2 * STRIDE, le=MAX_SIDE, multiple_of=STRIDE)]
Size = Annotated[
    _Side | tuple[_Side, _Side],
    BeforeValidator(_parse_size),
    _describe_values(
        f"a multiple of {STRIDE} from {2 * STRIDE} to {MAX_SIDE}, or two as WIDTHxHEIGHT"
    ),
]

_LevelAnchors = Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=1)]
Anchors = Annotated[
    Literal["auto", "none"] | tuple[_LevelAnchors, ...],
    OffIsNoneLiteral,
    _describe_values("auto, none, or for each level a list of [width, height]"),
]

_XyScale = Annotated[float, Field(ge=1, le=2)]
PerLevelScale = Annotated[
    _XyScale | tuple[_XyScale, ...], _describe_values("a number from 1 to 2, or one for each level")
]

OptionalPath = Annotated[str | None, OffIsNone]
TimmName = Annotated[
    str, Field(pattern=r"^[\w.-]+$"), _describe_values("a name such as resnet18.a1_in1k")
]
Layers = Annotated[
    tuple[str, ...], _describe_values("a list such as ['convolutional filters=32 size=3']")
]
Freeze = Annotated[
    Literal["auto", "backbone"] | Annotated[int, Field(ge=0)],
    make_on_off_validator(on="backbone", off=0),
]
Scales = Annotated[
    tuple[Annotated[float, Field(ge=0.25, le=4)], ...],
    Field(min_length=1, max_length=8),
    BeforeValidator(_parse_number_list),
    _describe_values("up to 8 numbers from 0.25 to 4, such as 1,0.75"),
]
Transforms = Annotated[
    tuple[Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=1)], ...],
    BeforeValidator(_parse_transforms),
    _describe_values("a list such as [CLAHE, {MotionBlur: {p: 0.2}}]"),
]
ImportPaths = Annotated[
    tuple[ImportPath, ...],
    BeforeValidator(_parse_name_list),
    _describe_values("a list of import paths, such as [my_package.transforms:Fog]"),
]
Loggers = Annotated[
    tuple[Literal["tensorboard", "mlflow", "wandb"], ...],
    BeforeValidator(_parse_name_list),
    _describe_values("a list of tensorboard, mlflow and wandb"),
]
