"""Decodes a large JPEG at 1/2, 1/4 or 1/8 of its size, which skips most of the inverse DCT."""

import cv2
import numpy as np

from yolo4.data.dataset import ImageInfo
from yolo4.data.images import TRANSPOSED_ORIENTATIONS, read_jpeg_header

_REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # these are the scale bits alone, without IMREAD_COLOR
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
_DECODE_FLAGS = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION


def read_reduced_jpeg(image: ImageInfo, size: np.ndarray) -> np.ndarray | None:
    """Return `image` as [H, W, 3] RGB at `size` = (W, H), with its EXIF orientation applied.

    Return None unless it is a valid JPEG of the recorded size, over twice as large as `size`.
    """
    recorded_size = np.array([image.width, image.height])
    max_factor = (recorded_size / size).min()
    if max_factor <= 2:
        return None
    header = read_jpeg_header(image.path)
    if header is None:
        return None
    stored_size, orientation = header
    is_transposed = orientation in TRANSPOSED_ORIENTATIONS
    if is_transposed:
        size, recorded_size = size[::-1], recorded_size[::-1]
    if stored_size != tuple(recorded_size):
        return None
    factor = next(factor for factor in _REDUCTION_FLAGS if factor <= max_factor)
    flags = _DECODE_FLAGS | _REDUCTION_FLAGS[factor]
    pixels = cv2.imdecode(np.fromfile(image.path, np.uint8), flags)
    if pixels is None:
        return None

    # The decoder rounds each side up. Explicit scales keep its partial last pixel from shifting
    # the image against its boxes.
    scale_x, scale_y = factor * size / recorded_size
    interpolation = cv2.INTER_AREA if max(scale_x, scale_y) < 0.5 else cv2.INTER_LINEAR
    pixels = cv2.resize(pixels, None, fx=scale_x, fy=scale_y, interpolation=interpolation)
    pixels = pixels[: size[1], : size[0]]
    if is_transposed:
        pixels = cv2.transpose(pixels)
    if orientation in (2, 3, 6, 7):
        pixels = cv2.flip(pixels, 1)
    if orientation in (3, 4, 7, 8):
        pixels = cv2.flip(pixels, 0)
    return pixels
