"""Any timm model as the backbone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from yolo4.errors import (
    UserError,
    import_optional_dependency,
    suggest_closest_name,
    summarize_error,
)
from yolo4.models.backbones.base import Backbone, BackboneSpec

TEST_IMAGE_SIZE = 128


class TimmBackbone(Backbone):
    """Takes the feature maps nearest to `strides`, and resamples those with another stride.

    1×1 convolutions then reduce their channels, since a classifier's last map is far too wide.

    Raises:
        UserError: If timm has no model `name`, or cannot download its weights.
    """

    mean: Tensor
    deviation: Tensor  # the standard deviation; the name is a state-dict key

    def __init__(self, spec: BackboneSpec, name: str, pretrained: bool):
        super().__init__()
        self.model = _create_timm_model(name, pretrained)
        source_strides = self.model.feature_info.reduction()
        source_channels = self.model.feature_info.channels()
        self.feature_indices = [_find_nearest(source_strides, stride) for stride in self.strides]
        self.out_channels = spec.scale_channels(64, 128, 256)
        self.adapters = nn.ModuleList(
            spec.build_conv(source_channels[index], out_channels, 1)
            for index, out_channels in zip(self.feature_indices, self.out_channels, strict=True)
        )
        data_config = self.model.pretrained_cfg
        self.fixed_size = data_config["input_size"][1:] if data_config["fixed_input_size"] else None
        self.needs_resampling = [
            bool(self.fixed_size) or source_strides[index] != stride
            for index, stride in zip(self.feature_indices, self.strides, strict=True)
        ]
        self.is_channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        self.register_buffer("mean", torch.tensor(data_config["mean"]).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(data_config["std"]).view(-1, 1, 1))
        self._inspect_forward_pass()

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        if self.fixed_size:
            images = interpolate(images, self.fixed_size, mode="bilinear")
        source_maps = self.model((images - self.mean) / self.deviation)
        feature_maps = []
        for level, stride in enumerate(self.strides):
            x = source_maps[self.feature_indices[level]]
            if self.is_channels_last:
                x = x.permute(0, 3, 1, 2)
            x = self.adapters[level](x)
            if self.needs_resampling[level]:
                x = interpolate(x, (height // stride, width // stride), mode="bilinear")
            feature_maps.append(x)
        return feature_maps

    def get_backbone_modules(self) -> list[nn.Module]:
        return [self.model]

    @torch.enable_grad()
    def _inspect_forward_pass(self) -> None:
        """Resample maps that lose cells to padding, as Inception's do. Freeze unused parameters."""
        feature_maps = self.eval()(torch.zeros(1, 3, TEST_IMAGE_SIZE, TEST_IMAGE_SIZE))
        for level, stride in enumerate(self.strides):
            if feature_maps[level].shape[-1] != TEST_IMAGE_SIZE // stride:
                self.needs_resampling[level] = True
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        sums = [x.sum() for x in feature_maps]
        gradients = torch.autograd.grad(sums, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train()


def _create_timm_model(name: str, pretrained: bool) -> Any:
    timm = import_optional_dependency("timm", "timm")
    if not timm.is_model(name):
        suggestion = suggest_closest_name(name, timm.list_models())
        raise UserError(f"model.backbone.name: timm has no model {name}.{suggestion}")
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True)
    except Exception as error:  # the errors of timm and of the hub share no base class
        raise UserError(
            f"model.backbone.name: timm cannot provide {name}: {summarize_error(error)}."
        ) from None


def _find_nearest(strides: list[int], target_stride: int) -> int:
    """Return the index of the stride nearest to `target_stride`. The deepest one wins a tie."""
    indices = reversed(range(len(strides)))
    return min(indices, key=lambda index: abs(math.log(strides[index] / target_stride)))
