"""Renders batches on the GPU, from a pool of images that is resident there."""

import math
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from yolo4.data.images import PAD_VALUE
from yolo4.data.transforms.geometry import CUTOUT_TILE, TileParams
from yolo4.structures.batch import PackedTileParams

MAX_MEMORY_FRACTION = 0.1  # of the GPU's free memory, for holding the entire split
BYTES_PER_PROGRAM = 512
IMAGE_COLUMN = 8  # of int_params


def pack_tile_params(
    tiles: TileParams,
    image_keys: list[tuple[int, int]],
    image_sizes: np.ndarray,
    input_size: tuple[int, int],
) -> PackedTileParams:
    """Convert `tiles` to the arguments of the warp kernel.

    Args:
        image_keys: (position, image index) of each source image, sorted by image index.
        image_sizes: [image_count, 2] width and height of every resized image.
        input_size: Width and height of the samples.
    """
    is_active = tiles.active_mask.any(0)
    keys = np.array(image_keys)
    # CutOut is rendered as an empty source box on a black background.
    has_image = np.flatnonzero(is_active)[:, None] != CUTOUT_TILE
    image_indices, source_boxes, matrices, destination_boxes, alphas = (
        field[:, is_active] for field in tiles
    )
    key_indices = keys[:, 1].searchsorted(image_indices).clip(max=len(keys) - 1)
    widths = image_sizes[image_indices, 0]
    int_params = np.dstack([destination_boxes, source_boxes * has_image, key_indices, widths])
    inverses = np.linalg.inv(matrices[..., :2])
    translations = inverses @ (0.5 - matrices[..., 2:]) - 0.5  # between pixel centers
    inverse_matrices = np.concatenate([inverses, translations], -1).reshape(*alphas.shape, 6)
    backgrounds = np.broadcast_to(PAD_VALUE * has_image.T, alphas.shape)
    float_params = np.dstack([inverse_matrices, alphas, backgrounds])
    return PackedTileParams(
        torch.from_numpy(np.ascontiguousarray(int_params)),
        torch.from_numpy(np.ascontiguousarray(float_params, np.float32)),
        torch.from_numpy(keys),
        *input_size,
    )


class GpuRenderer:
    """Holds the entire split if it fits, and otherwise an LRU cache of `min_capacity` images."""

    def __init__(
        self,
        get_image: Callable[[int, int], np.ndarray],
        upload: Callable[[Tensor], Tensor],
        byte_counts: np.ndarray,
        min_capacity: int,
        device: torch.device,
    ):
        """Allocate the image pool on `device`.

        Args:
            get_image: Returns the resized image for a (position, image index) key.
            upload: Copies a pinned tensor to `device`.
            byte_counts: [image_count] size of each resized image in bytes.
        """
        self._get_image = get_image
        self._upload = upload
        capacity = len(byte_counts)
        slot_bytes = int(byte_counts.max())
        free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        if capacity * slot_bytes > MAX_MEMORY_FRACTION * free_bytes:
            capacity = min(capacity, min_capacity)
        self._images = torch.empty(capacity, slot_bytes, dtype=torch.uint8, device=device)
        self._slots: OrderedDict[int, int] = OrderedDict()  # by image index, least recent first

    def render(self, params: PackedTileParams) -> Tensor:
        """Return the batch's pixels, [B, H, W, 3] uint8."""
        from yolo4.kernels.warp_kernel import warp_tiles_kernel  # Triton is not on every platform

        images = self._images
        batch_size, tile_count, _ = params.int_params.shape
        slots = self._load_images(params.image_keys.tolist())
        int_params = params.int_params.to(images.device, non_blocking=True, copy=True)
        float_params = params.float_params.to(images.device, non_blocking=True)
        int_params[..., IMAGE_COLUMN] = slots[int_params[..., IMAGE_COLUMN]] * images.stride(0)
        output = images.new_empty(batch_size, params.height, params.width, 3)
        grid = (math.ceil(3 * params.width / BYTES_PER_PROGRAM), params.height, batch_size)
        with torch.cuda.device(images.get_device()):
            warp_tiles_kernel[grid](
                images,
                int_params,
                float_params,
                output,
                tile_count,
                params.width,
                params.height,
                BYTES_PER_PROGRAM,
            )
        return output

    def _load_images(self, keys: list[list[int]]) -> Tensor:
        """Upload those of `keys` that are not resident, and return the slot of each."""
        for _, index in keys:
            if index in self._slots:
                self._slots.move_to_end(index)
        if missing_keys := [key for key in keys if key[1] not in self._slots]:
            staging = self._allocate_pinned(len(missing_keys), self._images.shape[1])
            for row, (position, index) in zip(staging.numpy(), missing_keys, strict=True):
                pixels = self._get_image(position, index)
                row[: pixels.size] = pixels.ravel()
                is_full = len(self._slots) == len(self._images)
                slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._slots[index] = slot
            self._images[self._upload_slots(missing_keys)] = self._upload(staging)
        return self._upload_slots(keys)

    def _upload_slots(self, keys: list[list[int]]) -> Tensor:
        slots = [self._slots[index] for _, index in keys]
        host_slots = torch.tensor(slots, pin_memory=self._images.is_cuda)
        return host_slots.to(self._images.device, non_blocking=True)

    def _allocate_pinned(self, *shape: int) -> Tensor:
        """Allocate a staging buffer. PyTorch reuses it only after its copies have completed."""
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._images.is_cuda)
