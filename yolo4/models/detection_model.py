"""A backbone, a neck and a head as one module."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from yolo4.models.backbones.base import Backbone
from yolo4.models.heads.base import DetectionHead
from yolo4.models.heads.box_coder import Priors
from yolo4.models.layers.conv import ConvNormAct
from yolo4.structures.head_outputs import HeadOutputs


class DetectionModel(nn.Module):
    def __init__(self, backbone: Backbone, neck: nn.Module, head: DetectionHead):
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head

    def forward(self, images: Tensor) -> HeadOutputs:
        """Return the raw outputs for [B, 3, H, W] RGB `images` in 0..1."""
        return self.head(self.neck(self.backbone(images)))

    def fuse(self) -> Self:
        """Return a copy for inference, with each BN merged into its convolution."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(model.modules()):
            if isinstance(module, ConvNormAct):
                module.fuse_conv_bn()
        return model

    def find_output_layers(self) -> dict[str, nn.Conv2d]:
        """Return the convolutions that the head declares as its outputs, by qualified name."""
        names = {module: name for name, module in self.named_modules()}
        return {names[layer]: layer for layer in self.head.get_output_layers()}

    def find_hidden_convolutions(self) -> dict[str, nn.Conv2d]:
        """Return all other convolutions, by qualified name."""
        output_layers = self.find_output_layers()
        return {
            name: module
            for name, module in self.named_modules()
            if isinstance(module, nn.Conv2d) and name not in output_layers
        }


class DeployModel(nn.Module):
    """A fused copy of a model, with decoding. It computes in `dtype`, and returns float32."""

    def __init__(
        self,
        network: DetectionModel,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ):
        super().__init__()
        self.network = network.fuse().to(device, dtype)  # the name prefixes ONNX initializers
        self.dtype = dtype

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the fields of `Predictions` that are not None, for images of any size."""
        head = self.network.head
        table = head.generate_priors((images.shape[3], images.shape[2]))
        priors = Priors.from_table(table.to(images.device, non_blocking=True))
        predictions = head.box_coder.decode(self.network(images.to(self.dtype)), priors)
        return tuple(field for field in predictions if field is not None)
