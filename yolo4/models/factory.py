"""Builds a model from its config. The layers themselves take explicit arguments."""

from collections.abc import Callable

import torch
from torch import nn

from yolo4.config.components import get_component, list_import_paths, report_component_errors
from yolo4.config.darknet_layers import parse_layer_graph
from yolo4.config.field_types import is_import_path
from yolo4.config.schema import Config, ModelConfig
from yolo4.device import fork_rng
from yolo4.errors import UserError
from yolo4.models.backbones.base import Backbone, BackboneSpec
from yolo4.models.backbones.csp_darknet import CSPDarknet
from yolo4.models.backbones.csp_darknet_lite import CSPDarknetLite
from yolo4.models.backbones.csp_resnext import CSPResNeXt
from yolo4.models.backbones.darknet_graph import DarknetGraph
from yolo4.models.backbones.timm_backbone import TimmBackbone
from yolo4.models.backbones.tiny_darknet import TinyDarknet
from yolo4.models.backbones.yolox_darknet import YoloxDarknet
from yolo4.models.detection_model import DetectionModel
from yolo4.models.heads.base import Anchors, DetectionHead, HeadSpec
from yolo4.models.heads.coupled_head import CoupledHead
from yolo4.models.heads.decoupled_head import DecoupledHead
from yolo4.models.necks.asff import ASFF
from yolo4.models.necks.base import Neck, NeckSpec
from yolo4.models.necks.bifpn import BiFPN
from yolo4.models.necks.csp_pan import CSPPAN
from yolo4.models.necks.fpn import FPN, NoFusionNeck, SkipConnectionNeck
from yolo4.models.necks.pan import PAN, SFAM
from yolo4.models.verification import check_backbone, check_forward_pass

BACKBONES: dict[str, Callable[[BackboneSpec], Backbone]] = {
    "lean": CSPDarknetLite,
    "cspdarknet": CSPDarknet,
    "cspresnext": CSPResNeXt,
    "tiny": TinyDarknet,
    "yolox": YoloxDarknet,
}
NECKS: dict[str, Callable[[NeckSpec], Neck]] = {
    "pan": PAN,
    "none": NoFusionNeck,
    "skip": SkipConnectionNeck,
    "fpn": FPN,
    "sfam": SFAM,
    "asff": ASFF,
    "bifpn": BiFPN,
    "csp_pan": CSPPAN,
}
HEADS: dict[str, type[DetectionHead]] = {"coupled": CoupledHead, "decoupled": DecoupledHead}


def build_model(config: ModelConfig, class_count: int, pretrained: bool = False) -> DetectionModel:
    """Return a model in training mode. It imports the components that `config` names.

    Args:
        config: Its anchors must be resolved, if its head uses any.
        pretrained: Download the weights of a timm backbone.

    Raises:
        UserError: If a user's component fails, or does not follow its interface.
    """
    components = list_import_paths(config, "model.")
    with report_component_errors(components):
        backbone = _build_backbone(config, pretrained)
        neck = None if config.layers else _build_neck(config, backbone)
        head = _build_head(config, backbone, neck, class_count)
        model = DetectionModel(backbone, nn.Identity() if neck is None else neck, head)
        if components:
            check_forward_pass(model, config.stride)
    return model


def build_seeded_model(
    config: Config, class_count: int, pretrained: bool = False
) -> DetectionModel:
    """Return a model whose initial weights depend only on `config.seed`."""
    with fork_rng(torch.device("cpu"), config.seed):
        return build_model(config.model, class_count, pretrained)


def count_anchor_levels(config: ModelConfig) -> int:
    """Return the number of levels that need anchors, which is 0 for an anchor-free head."""
    if not _get_head_type(config).uses_anchors:
        return 0
    if not is_import_path(config.backbone.kind):
        return config.level_count
    with (
        report_component_errors(list_import_paths(config, "model.")),
        fork_rng(torch.device("cpu"), 0),
    ):
        return len(_build_backbone(config, pretrained=False).strides)


def _build_backbone(config: ModelConfig, pretrained: bool) -> Backbone:
    if config.layers:
        return DarknetGraph(parse_layer_graph(config.layers))
    section = config.backbone
    spec = BackboneSpec(
        config.width, config.depth, section.activation, section.csp, section.miwrc, config.depthwise
    )
    if section.kind == "timm":
        return TimmBackbone(spec, section.name, pretrained)
    backbone = get_component(section.kind, BACKBONES, Backbone)(spec)
    check_backbone(backbone, config.stride)
    return backbone


def _build_neck(config: ModelConfig, backbone: Backbone) -> Neck:
    section = config.neck
    spec = NeckSpec(
        backbone.out_channels,
        section.width,
        section.convs,
        section.context,
        section.activation,
        config.depthwise,
    )
    return get_component(section.kind, NECKS, Neck)(spec)


def _build_head(
    config: ModelConfig, backbone: Backbone, neck: Neck | None, class_count: int
) -> DetectionHead:
    head_type, level_count = _get_head_type(config), len(backbone.strides)
    xy_scale = config.head.xy_scale
    spec = HeadSpec(
        in_channels=backbone.out_channels if neck is None else neck.out_channels,
        hidden_channels=[0] * level_count if neck is None else neck.head_channels,
        strides=backbone.strides,
        xy_scales=xy_scale if isinstance(xy_scale, tuple) else [xy_scale] * level_count,
        class_count=class_count,
        anchors=_get_anchors(config, head_type),
        attention=config.neck.attention,
        activation=config.neck.activation,
        size_decoding=config.head.size_decoding,
        uncertainty=config.head.uncertainty,
        center_decoding=config.head.center_decoding,
        use_depthwise=config.depthwise,
    )
    for key, values in (("anchors", spec.anchors), ("xy_scale", spec.xy_scales)):
        if values is not None and len(values) != level_count:
            raise UserError(
                f"model.head.{key} has {len(values)} levels, and the backbone has {level_count}."
            )
    return head_type(spec)


def _get_head_type(config: ModelConfig) -> type[DetectionHead]:
    return get_component(config.head.kind, HEADS, DetectionHead)


def _get_anchors(config: ModelConfig, head_type: type[DetectionHead]) -> Anchors | None:
    anchors = config.head.anchors
    if anchors == "auto" and head_type.uses_anchors:
        raise ValueError("model.head.anchors is auto; resolve it before building the model")
    if isinstance(anchors, str):
        return None
    if not head_type.uses_anchors:
        raise UserError("this head uses no anchors. Set model.head.anchors=none.")
    return anchors
