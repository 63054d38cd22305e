"""A ring buffer of recently decoded images, shared by the loader workers of one rank."""

import numpy as np

from yolo4.data.image_cache import ImageCache
from yolo4.data.shared_buffer import SharedBuffer


class ImagePool:
    """Images are keyed by their position in the run's sample sequence.

    It needs no lock. A slot is tagged only after its pixels are written, and two workers that miss
    the same position write the same bytes. `capacity` must exceed the distance between any two
    positions that are in use at the same time.
    """

    def __init__(self, source: ImageCache, capacity: int, shared: bool):
        self._source = source
        self._capacity = capacity
        self._slot_bytes = int(source.byte_counts.max())
        self._pixels = SharedBuffer(capacity * self._slot_bytes)
        self._tags = SharedBuffer(capacity * np.dtype(np.int64).itemsize)
        self._tags.array.view(np.int64)[:] = np.iinfo(np.int64).min
        if shared:
            self._pixels.share(keep_content=False)
            self._tags.share()

    def get_image(self, position: int, image_index: int) -> np.ndarray:
        """Return a view of the image, which is read from the source if the pool lacks it."""
        slot = position % self._capacity
        tags = self._tags.array.view(np.int64)
        start = slot * self._slot_bytes
        width, height = self._source.sizes[image_index]
        pixels = self._pixels.array[start : start + 3 * width * height].reshape(height, width, 3)
        if tags[slot] != position:
            np.copyto(pixels, self._source[image_index])
            tags[slot] = position
        return pixels
