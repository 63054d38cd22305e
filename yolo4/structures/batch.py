"""A training batch, as the loader yields it."""

from typing import NamedTuple

from torch import Tensor

from yolo4.structures.targets import Targets


class PackedTileParams(NamedTuple):
    """The visible tiles of a batch, in the layout that `warp_tiles_kernel` documents."""

    int_params: Tensor  # [B, T, 10] int64; each tile refers to a row of `image_keys`
    float_params: Tensor  # [B, T, 8] float32
    image_keys: Tensor  # [images, 2] position in the run, and image index
    width: int
    height: int


class Batch(NamedTuple):
    """Rendered pixels, their targets, and the parameters of the transforms on the device."""

    pixels: Tensor  # [B, H, W, 3] uint8; empty until `tile_params` are rendered
    color_matrices: Tensor  # [B, 3, 4]
    noise_std: Tensor  # [B]
    stylized_indices: Tensor  # [R] samples
    styles: Tensor  # [R] in 0..1: selects the style of each
    seed: int  # for random numbers that are drawn on the device
    has_noise: bool
    targets: Targets
    tile_params: PackedTileParams | None
