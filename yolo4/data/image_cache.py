"""A split's images at the input size: from memory, from a cache file, or decoded on demand."""

import numpy as np

from yolo4.config.schema import DataConfig
from yolo4.data.dataset import DatasetSplit
from yolo4.data.disk_cache import build_cache_file
from yolo4.data.images import compute_resized_sizes, read_and_verify_image, resize_image
from yolo4.data.reduced_jpeg import read_reduced_jpeg
from yolo4.data.shared_buffer import SharedBuffer
from yolo4.system import get_available_memory, map_in_threads

MAX_MEMORY_FRACTION = 0.5  # of the available memory, for data.cache=auto


class ImageCache:
    """The resized images of a split, by index, stored as `data.cache` selects."""

    def __init__(
        self,
        split: DatasetSplit,
        config: DataConfig,
        local_world_size: int = 1,
        reduced_decoding: bool = False,
    ):
        """Decode all images now, unless they are to be decoded on demand.

        Args:
            local_world_size: The number of ranks on this machine. Each has its own memory cache.
            reduced_decoding: Decode large JPEGs at a reduced size. It is for training only, since
                the pixels differ slightly from those of prediction.

        Raises:
            UserError: If an image is corrupt, or the cache file cannot be written.
        """
        self.split = split
        self.input_size = config.input_size
        self.resize = config.resize
        self.reduced_decoding = reduced_decoding
        # [image_count, 2]
        self.sizes = compute_resized_sizes(split.sizes, self.input_size, self.resize)
        self.byte_counts = 3 * self.sizes.prod(1)
        self._offsets = np.append(0, self.byte_counts).cumsum()
        total_bytes = int(self._offsets[-1])
        fits_in_memory = (
            local_world_size * total_bytes < MAX_MEMORY_FRACTION * get_available_memory()
        )
        is_in_memory = config.cache == "on" or (config.cache == "auto" and fits_in_memory)
        self._buffer: SharedBuffer | None = None
        if is_in_memory:
            self._buffer = SharedBuffer(total_bytes)
            list(map_in_threads(self._load_into_memory, range(len(split))))
        elif config.cache == "disk":
            settings = (self.input_size, self.resize, reduced_decoding)
            path = build_cache_file(split, config, settings, self._decode, total_bytes)
            self._buffer = SharedBuffer.map_read_only(path)

    @property
    def is_decoded(self) -> bool:
        """Whether every image has been decoded, and is therefore known to be valid."""
        return self._buffer is not None

    def __getitem__(self, index: int) -> np.ndarray:
        """Return image `index` as [H, W, 3] uint8 RGB, resized and not padded."""
        if self._buffer is None:
            return self._decode(index)
        width, height = self.sizes[index]
        pixels = self._buffer.array[self._offsets[index] : self._offsets[index + 1]]
        return pixels.reshape(height, width, 3)

    def read_original(self, index: int) -> np.ndarray:
        """Return image `index` as [H, W, 3] uint8 RGB, at its original size."""
        return read_and_verify_image(self.split.images[index])

    def _load_into_memory(self, index: int) -> None:
        np.copyto(self[index], self._decode(index))

    def _decode(self, index: int) -> np.ndarray:
        if self.reduced_decoding:
            pixels = read_reduced_jpeg(self.split.images[index], self.sizes[index])
            if pixels is not None:
                return pixels
        return resize_image(self.read_original(index), self.input_size, self.resize)
