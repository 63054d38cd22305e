"""Image files with several pages or frames: TIFF, and animated PNG, WebP and AVIF."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from yolo4.data.images import convert_to_rgb, read_image_header
from yolo4.errors import FrameError

# An MPO file has one main image: the others are previews, depth maps or gain maps.
MULTI_PAGE_SUFFIXES = (".tif", ".tiff", ".png", ".webp", ".avif")


def is_multi_page(path: Path) -> bool:
    """Return False for an unreadable file too: `read_image` reports its error."""
    if path.suffix.lower() not in MULTI_PAGE_SUFFIXES:
        return False
    try:
        with Image.open(path) as image:
            return image.format != "MPO" and getattr(image, "is_animated", False)
    except Exception:  # the errors of Pillow's decoders share no base class
        return False


def read_pages(path: Path) -> Iterator[np.ndarray | FrameError]:
    """Yield each page as [H, W, 3] uint8 RGB, or an error in the position of a corrupt one."""
    read_image_header(path)  # applies the size limits
    with Image.open(path) as image:
        for index in itertools.count():
            try:
                with warnings.catch_warnings(action="ignore"):  # they repeat the error below
                    image.seek(index)
            except EOFError:
                return
            except Exception as error:
                yield FrameError(f"{path}: the pages from index {index} are corrupt: {error}.")
                return
            yield _decode_page(image, f"{path}: page {index}")


def _decode_page(image: Image.Image, location: str) -> np.ndarray | FrameError:
    if image.mode in ("I", "F"):
        return FrameError(f"{location} has 32-bit values, whose range is unknown.")
    try:
        return convert_to_rgb(image)
    except Exception as error:
        return FrameError(f"{location} cannot be decoded: {error}.")
