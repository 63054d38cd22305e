"""Thumbnails for HTML reports. The browser draws their boxes, so captions work in any language."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from yolo4.data.dataset import ImageInfo
from yolo4.data.images import read_and_verify_image

THUMBNAIL_SIZE = 560  # pixels on the longer side
MAX_OVERLAYS = 400  # per image


class BoxOverlay(NamedTuple):
    """A rectangle to draw over an image."""

    box: list[float]  # xyxy
    color: str
    caption: str = ""
    dashed: bool = False


class AnnotatedImage(NamedTuple):
    """An item of a report's gallery."""

    thumbnail: Image.Image
    overlays: list[BoxOverlay]  # in the thumbnail's pixels
    caption: str


def annotate_image(image: ImageInfo, overlays: list[BoxOverlay], caption: str) -> AnnotatedImage:
    """Read `image` as a thumbnail, and scale `overlays` from the original's pixels to it.

    Raises:
        UserError: The image file is corrupt.
    """
    thumbnail = Image.fromarray(read_and_verify_image(image))
    thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    scale = thumbnail.width / image.width
    scaled_overlays = [
        overlay._replace(box=np.multiply(overlay.box, scale).round(1).tolist())
        for overlay in overlays[:MAX_OVERLAYS]
    ]
    if len(overlays) > MAX_OVERLAYS:
        caption += f" ({MAX_OVERLAYS} of {len(overlays)} boxes drawn)"
    return AnnotatedImage(thumbnail, scaled_overlays, caption)
