"""Convolutions on x86 CPUs, with weights prepacked in oneDNN's layout and the activation fused.

By default, PyTorch reorders each weight at every call. The private operators that avoid this are
those that torch.compile uses, without its minute of compilation. No other module calls them, and
without them the model keeps PyTorch's public convolution.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability

from yolo4.inference.backends.passes import copy_modules, is_plain_convolution, is_unmodified
from yolo4.models.detection_model import DetectionModel
from yolo4.models.layers.conv import ConvNormAct

# From an activation's module type to the name of oneDNN's post-operation.
POST_OP_NAMES: dict[type[nn.Module], str] = {
    nn.Identity: "none",
    nn.LeakyReLU: "leaky_relu",
    nn.ReLU: "relu",
    nn.SiLU: "swish",
    nn.Hardswish: "hardswish",
}
_operators = torch.ops.mkldnn


class PostOp(NamedTuple):
    """An activation that oneDNN applies inside the convolution."""

    name: str = "none"
    scalars: tuple[float, ...] = ()


class PrepackedConv2d(nn.Conv2d):
    """A convolution for inference. Its weight must not change after the first call."""

    # The layout depends on the input shape. Only the last one is kept, to limit memory use.
    _cache: tuple[torch.Size, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, PostOp())

    def convolve(self, x: Tensor, post_op: PostOp) -> Tensor:
        if x.ndim == 3:  # the operator needs a batch dimension
            return self.convolve(x[None], post_op)[0]
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        entry = self._cache  # read once, since another thread may replace it
        if entry is None or entry[0] != x.shape:
            entry = x.shape, _operators._reorder_convolution_weight(self.weight, *geometry, x.shape)
            self._cache = entry
        _, weight = entry
        return _operators._convolution_pointwise(x, weight, self.bias, *geometry, *post_op, "")

    def __getstate__(self) -> dict[str, Any]:
        """Omit the packed weight, which can be neither copied nor pickled."""
        return super().__getstate__() | {"_cache": None}


class PrepackedConvAct(ConvNormAct):
    """A block without normalization, whose activation runs inside its convolution."""

    conv: PrepackedConv2d
    post_op: PostOp

    def forward(self, x: Tensor) -> Tensor:
        return self.conv.convolve(x, self.post_op)


@cache
def can_prepack(dtype: torch.dtype) -> bool:
    """Return whether this CPU and this version of PyTorch have the operators for `dtype`."""
    if get_cpu_capability() not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return False
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    try:
        if dtype == torch.bfloat16 and not _operators._is_mkldnn_bf16_supported():
            return False
        conv = PrepackedConv2d(1, 1, 1, bias=False, device="meta")  # meta consumes no randomness
        conv.weight = nn.Parameter(torch.ones(1, 1, 1, 1, dtype=dtype), requires_grad=False)
        conv(conv.weight)
    except (AttributeError, RuntimeError):  # an operator is missing, or has another signature
        return False
    return True


def prepack_weights(model: DetectionModel) -> DetectionModel:
    """Return a copy of a fused `model`, for inference only. `can_prepack` must hold for its dtype.

    It converts the output layers and the convolutions of `ConvNormAct` blocks, except subclasses
    and modules with hooks.
    """
    model = copy_modules(model)
    blocks = [module for module in model.modules() if isinstance(module, ConvNormAct)]
    for conv in [*model.head.get_output_layers(), *(block.conv for block in blocks)]:
        if is_plain_convolution(conv):
            conv.__class__ = PrepackedConv2d
    for block in blocks:
        if post_op := _find_post_op(block):
            block.__class__ = PrepackedConvAct
            block.post_op = post_op  # type: ignore[assignment]
    return model


def _find_post_op(block: ConvNormAct) -> PostOp | None:
    """Return the post-operation that equals all that `block` does after its convolution."""
    activation = block.activation
    is_fusable = (
        is_unmodified(block, ConvNormAct)
        and is_unmodified(block.conv, PrepackedConv2d)
        and is_unmodified(block.norm, nn.Identity)
        and is_unmodified(activation, type(activation))
        and type(activation) in POST_OP_NAMES
    )
    if not is_fusable:
        return None
    scalars = (activation.negative_slope,) if isinstance(activation, nn.LeakyReLU) else ()
    return PostOp(POST_OP_NAMES[type(activation)], scalars)
