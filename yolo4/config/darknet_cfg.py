"""Reads Darknet .cfg files into config values, and writes them from a config."""

from pathlib import Path
from typing import Any, NamedTuple

from yolo4.config.darknet_layers import (
    LAYER_DEFAULTS,
    DarknetLayer,
    DarknetLayerError,
    find_yolo_layers,
    format_layer,
    parse_layer_graph,
    parse_option,
    split_layer_spec,
)
from yolo4.config.darknet_training import convert_training_keys
from yolo4.config.field_types import STRIDE
from yolo4.config.schema import Config
from yolo4.errors import UserError
from yolo4.file_io import read_text
from yolo4.log import log_warning_once

_SECTION_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}
# Unsupported options that change what a layer computes or stores, each with its neutral value.
# Darknet's other options affect only its own training, and are ignored.
_UNSUPPORTED_OPTIONS: dict[str, str | None] = {
    **dict.fromkeys(("share_index", "stride_x", "stride_y", "embedding_layer"), None),
    **dict.fromkeys(("antialiasing", "binary", "xnor", "bin_output", "flipped", "reverse"), "0"),
    **dict.fromkeys(("coordconv", "sway", "rotate", "stretch", "stretch_sway", "scale_wh"), "0"),
    **dict.fromkeys(("dontload", "dontloadscales", "maxpool_depth", "maxpool_zero_nonmax"), "0"),
    "scale": "1",
    "activation": "linear",
}


class DarknetCfg(NamedTuple):
    settings: dict[str, Any]  # by dotted key
    class_count: int


class _CfgSection(NamedTuple):
    kind: str
    options: dict[str, str]
    line_number: int

    def get_option(self, key: str, default: Any) -> Any:
        return parse_option(key, self.options[key], default) if key in self.options else default


class _YoloLayerParams(NamedTuple):
    anchors: list[tuple[float, float]]
    xy_scale: float
    class_count: int
    new_coords: bool


def read_cfg(path: Path) -> DarknetCfg:
    """Return the model and input settings of the .cfg at `path`, and its class count.

    Raises:
        UserError: If the file is invalid, or has an unsupported layer or option.
    """
    net, *sections = _read_sections(path)
    try:
        layer_specs = tuple(map(_format_layer_spec, sections))
        layers = parse_layer_graph(layer_specs)
        levels = [
            _parse_yolo_section(index, sections[index], layers[index - 1])
            for index in find_yolo_layers(layers)
        ]
        if len({(len(level.anchors), level.class_count, level.new_coords) for level in levels}) > 1:
            raise ValueError("the [yolo] layers differ in classes, new_coords or length of mask")
        if net.get_option("channels", 3) != 3:
            raise ValueError("[net] channels must be 3")
        settings = {
            "data.size": (net.get_option("width", 0), net.get_option("height", 0)),
            "data.resize": "letterbox" if net.get_option("letter_box", 0) else "stretch",
            "model.layers": layer_specs,
            "model.head.anchors": [level.anchors for level in levels],
            "model.head.xy_scale": [level.xy_scale for level in levels],
            "model.head.size_decoding": "squared" if levels[0].new_coords else "exp",
        }
    except DarknetLayerError as error:
        raise UserError(f"{path}, line {sections[error.index].line_number}: {error}.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from None
    return DarknetCfg(settings, levels[0].class_count)


def read_training_cfg(path: Path) -> dict[str, Any]:
    """Return the model and training settings of a .cfg, and warn about the keys that are unused."""
    settings = read_cfg(path).settings
    net, *sections = _read_sections(path)
    last_head = [section for section in sections if section.kind == "yolo"][-1]
    try:
        training_settings, unused_keys = convert_training_keys(last_head.options | net.options)
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from None
    max_stride = max(layer.stride for layer in parse_layer_graph(settings["model.layers"]))
    if max_stride > STRIDE and training_settings.pop("train.random_shapes", 0):
        unused_keys.append("random")
    if unused_keys:
        log_warning_once(
            f"{path}: these keys have no equivalent, and are not used: {', '.join(unused_keys)}."
        )
    return settings | training_settings


def format_cfg(layer_specs: list[str], config: Config) -> str:
    """Return the text of a .cfg with `layer_specs`, and the input size of `config`."""
    width, height = config.data.input_size
    net = {"batch": 1, "subdivisions": 1, "width": width, "height": height, "channels": 3}
    net["letter_box"] = int(config.data.resize == "letterbox")
    sections = []
    for layer_spec in [format_layer("net", net), *layer_specs]:
        kind, options = split_layer_spec(layer_spec)
        lines = [f"{key}={value}\n" for key, value in options.items()]
        sections.append(f"[{kind}]\n{''.join(lines)}")
    return "\n".join(sections)


def _read_sections(path: Path) -> list[_CfgSection]:
    sections: list[_CfgSection] = []
    for line_number, raw_line in enumerate(read_text(path, limit_mib=32).split("\n"), 1):
        line = "".join(raw_line.split())
        key, separator, value = line.partition("=")
        if line.startswith("["):
            kind = line[1:].partition("]")[0]
            sections.append(_CfgSection(_SECTION_ALIASES.get(kind, kind), {}, line_number))
        elif line and line[0] not in "#;":
            if not (separator and sections):
                raise UserError(
                    f"{path}, line {line_number}: expected a [section], then key=value."
                )
            sections[-1].options.setdefault(key, value)  # Darknet uses a key's first value
    if not sections or sections[0].kind != "net":
        raise UserError(f"{path}: a Darknet .cfg starts with [net].")
    return sections


def _format_layer_spec(section: _CfgSection) -> str:
    """Keep the supported options, and the unsupported ones that `parse_layer_graph` must reject."""
    supported_options = LAYER_DEFAULTS.get(section.kind, {})
    options = {
        key: value
        for key, value in section.options.items()
        if key in supported_options or _UNSUPPORTED_OPTIONS.get(key, value) != value
    }
    return format_layer(section.kind, options)


def _parse_yolo_section(index: int, section: _CfgSection, conv: DarknetLayer) -> _YoloLayerParams:
    """Parse the [yolo] layer at `index`, and check it against its output convolution `conv`."""
    try:
        anchor_sides = section.get_option("anchors", (0.0,))
        anchor_count = section.get_option("num", 1)
        mask = section.get_option("mask", tuple(range(anchor_count)))
        class_count = section.get_option("classes", 20)
        new_coords = bool(section.get_option("new_coords", 0))
        if not mask or not all(0 <= i < min(anchor_count, len(anchor_sides) // 2) for i in mask):
            raise ValueError("mask has an index outside the list of anchors")
        expected_channels = len(mask) * (5 + class_count)
        if class_count < 1 or conv.channels != expected_channels:
            raise ValueError(
                f"{class_count} classes need filters={expected_channels} "
                f"in the previous layer, which has {conv.channels}"
            )
        expected_activation = "logistic" if new_coords else "linear"
        if conv.options["activation"] != expected_activation:
            raise ValueError(
                f"with new_coords={new_coords:d}, "
                f"the previous layer needs activation={expected_activation}"
            )
        anchors = [(anchor_sides[2 * i], anchor_sides[2 * i + 1]) for i in mask]
        xy_scale = section.get_option("scale_x_y", 1.0)
        return _YoloLayerParams(anchors, xy_scale, class_count, new_coords)
    except ValueError as error:
        raise DarknetLayerError(index, "yolo", error) from None
