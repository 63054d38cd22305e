"""Detection models. The names here are the interfaces and layers for users' own components."""

from yolo4.models.backbones.base import Backbone, BackboneSpec
from yolo4.models.heads.base import AssignmentCandidates, DetectionHead, HeadSpec
from yolo4.models.heads.box_coder import BoxCoder, Priors
from yolo4.models.heads.coupled_head import CoupledHead
from yolo4.models.heads.prior_grid import PriorGrid
from yolo4.models.layers.attention import build_attention
from yolo4.models.layers.context import ContextBlock
from yolo4.models.layers.conv import ConvNormAct
from yolo4.models.necks.base import Neck, NeckSpec
from yolo4.structures.head_outputs import HeadOutputs

__all__ = [
    "AssignmentCandidates",
    "Backbone",
    "BackboneSpec",
    "BoxCoder",
    "ContextBlock",
    "ConvNormAct",
    "CoupledHead",
    "DetectionHead",
    "HeadOutputs",
    "HeadSpec",
    "Neck",
    "NeckSpec",
    "PriorGrid",
    "Priors",
    "build_attention",
]
