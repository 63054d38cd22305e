"""3×3 convolutions by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

PyTorch has no such kernel for CPUs. The input and output transforms are sparse weighted sums of
pixels' channel vectors, which `embedding_bag` computes efficiently (Lavin and Gray 2016).
"""

import math
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from yolo4.inference.backends.passes import ModuleType, copy_modules, is_plain_convolution
from yolo4.models.layers.conv import ConvNormAct

MIN_CHANNELS = 64  # with fewer, the transforms cost as much as they save
MAX_CHANNEL_PAIRS = 512 * 512  # with more, the 4× larger weight exceeds the CPU cache
MIN_PIXELS = 100  # of a feature map
OUTPUT_TILE_SIZE = 4
INPUT_TILE_SIZE = 6
PRODUCT_COUNT = INPUT_TILE_SIZE**2
BIAS_PRODUCT_INDEX = 7  # this product has a coefficient of 1 in every output of its tile

# The paper's Bᵀ, G and Aᵀ.
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WEIGHT_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


class WinogradConv(nn.Conv2d):
    """A 3×3 convolution with stride 1 and padding 1, for inference after `transform_weight`."""

    def transform_weight(self) -> None:
        """Compute the [36, in_channels, out_channels] weight that `forward` uses."""
        transform = torch.tensor(np.kron(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM), dtype=torch.float32)
        weight = self.weight.permute(2, 3, 1, 0).flatten(0, 1)
        self.transformed_weight = nn.Parameter(
            torch.tensordot(transform, weight, 1), requires_grad=False
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[2] * x.shape[3] < MIN_PIXELS:
            return super().forward(x)
        batch_size, channels, height, width = x.shape
        input_transform, output_transform = _build_transforms(height, width)
        outputs = []
        for image in x.permute(0, 2, 3, 1):  # one at a time, to fit the CPU cache
            tiles = input_transform.multiply(image.reshape(-1, channels).contiguous())
            products = tiles.view(PRODUCT_COUNT, -1, channels) @ self.transformed_weight
            if self.bias is not None:
                products[BIAS_PRODUCT_INDEX] += self.bias
            outputs.append(output_transform.multiply(products.flatten(0, 1)))
        output = torch.cat(outputs) if batch_size > 1 else outputs[0]
        return output.view(batch_size, height, width, -1).permute(0, 3, 1, 2)


def convert_to_winograd(model: ModuleType) -> ModuleType:
    """Return a copy of a float32 CPU `model` that uses `WinogradConv` where it is faster."""
    model = copy_modules(model)
    for block in model.modules():
        if isinstance(block, ConvNormAct) and _is_winograd_faster(block.conv):
            block.conv.__class__ = WinogradConv
            block.conv.transform_weight()  # type: ignore[operator]
    return model


def _is_winograd_faster(conv: nn.Conv2d) -> bool:
    return (
        is_plain_convolution(conv)
        and conv.kernel_size == (3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and conv.groups == 1
        and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS
        and conv.in_channels * conv.out_channels <= MAX_CHANNEL_PAIRS
    )


class _CsrMatrix(NamedTuple):
    """A sparse matrix in compressed sparse row format."""

    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    @classmethod
    def from_coo(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Self:
        order = rows.argsort(kind="stable")
        row_offsets = rows[order].searchsorted(np.arange(rows.max() + 1))
        return cls(
            torch.tensor(columns[order], dtype=torch.int32),
            torch.tensor(row_offsets, dtype=torch.int32),
            torch.tensor(values[order], dtype=torch.float32),
        )

    def multiply(self, dense: Tensor) -> Tensor:
        return embedding_bag(
            self.column_indices, dense, self.row_offsets, mode="sum", per_sample_weights=self.values
        )


@lru_cache(maxsize=32)
def _build_transforms(height: int, width: int) -> tuple[_CsrMatrix, _CsrMatrix]:
    """Return the matrices from [pixels] to [36 × tiles], and from [36 × tiles] to [pixels]."""
    products, pixels, values = _list_entries(INPUT_TRANSFORM, height, width, padding=1)
    input_transform = _CsrMatrix.from_coo(products, pixels, values)
    products, pixels, values = _list_entries(OUTPUT_TRANSFORM.T, height, width, padding=0)
    return input_transform, _CsrMatrix.from_coo(pixels, products, values)


def _list_entries(
    transform: np.ndarray, height: int, width: int, padding: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the product indices, pixel indices and values of `transform` along both axes."""
    row_count = math.ceil(height / OUTPUT_TILE_SIZE)
    column_count = math.ceil(width / OUTPUT_TILE_SIZE)
    row, y_product, y, y_value = _list_axis_entries(transform, height, padding)[..., None]
    column, x_product, x, x_value = _list_axis_entries(transform, width, padding)
    product = INPUT_TILE_SIZE * y_product + x_product
    product_indices = (product * row_count + row) * column_count + column
    return product_indices.ravel(), (y * width + x).ravel(), (y_value * x_value).ravel()


def _list_axis_entries(transform: np.ndarray, length: int, padding: int) -> np.ndarray:
    """Return the [4, N] tile, product, pixel and value of each nonzero entry along one axis.

    `transform` is [6, pixels of a tile]. Entries in the padding are omitted.
    """
    tile_count = math.ceil(length / OUTPUT_TILE_SIZE)
    tile, product, offset = np.broadcast_to(transform, (tile_count, *transform.shape)).nonzero()
    pixel = OUTPUT_TILE_SIZE * tile + offset - padding
    is_inside = (pixel >= 0) & (pixel < length)
    return np.stack([tile, product, pixel, transform[product, offset]])[:, is_inside]
