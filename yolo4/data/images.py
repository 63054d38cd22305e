"""Image decoding and resizing, identical for training, evaluation and prediction."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngImageFile

from yolo4.config.schema import Resize
from yolo4.data.dataset import ImageInfo
from yolo4.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".dib", ".webp", ".tif", ".tiff"),
    *(".avif", ".jp2", ".j2k", ".jpf", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_OPENCV_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "WEBP", "TIFF")
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
PAD_VALUE = 128  # the gray of letterbox padding
MAX_FILE_BYTES = 2 << 30


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_image_header(path: Path) -> ImageInfo:
    """Return the size of an image after its EXIF orientation, without decoding the pixels.

    Raises:
        UserError: If the file is missing, too large, or not an image.
    """
    with _open_image(path) as image:
        width, height = image.size
        if _read_orientation(image) in TRANSPOSED_ORIENTATIONS:
            width, height = height, width
    return ImageInfo(path, width, height)


def has_multiple_frames(path: Path) -> bool:
    """Return whether the file has pages or animation frames after the one that is read."""
    with _open_image(path) as image:
        return getattr(image, "is_animated", False)


def read_image(path: Path) -> np.ndarray:
    """Return the image as [H, W, 3] uint8 RGB, with its EXIF orientation applied.

    Raises:
        UserError: If the file is missing, too large or corrupt.
    """
    with _open_image(path) as image:
        is_oriented = _read_orientation(image) != 1
        if (
            image.format not in _OPENCV_FORMATS
            or image.mode not in ("RGB", "L")
            or image.has_transparency_data
            or (image.format == "PNG" and is_oriented)  # OpenCV versions differ on eXIf
        ):
            return convert_to_rgb(image, exif_transpose=is_oriented)
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)  # faster than Pillow
    if pixels is None:
        raise UserError(f"{path}: the image is corrupt or truncated.")
    return pixels


def read_jpeg_header(path: Path) -> tuple[tuple[int, int], int] | None:
    """Return the stored size and the EXIF orientation of an RGB or grayscale JPEG, or None."""
    with _open_image(path) as image:
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
            return image.size, _read_orientation(image)
    return None


def read_and_verify_image(image: ImageInfo) -> np.ndarray:
    """Return `read_image(image.path)`, or raise a UserError if its size is not that of `image`."""
    pixels = read_image(image.path)
    height, width, _ = pixels.shape
    check_image_size(ImageInfo(image.path, width, height), (image.width, image.height))
    return pixels


def check_image_size(
    image: ImageInfo, recorded_size: Sequence[float], label_source: object = "its labels"
) -> None:
    """Raise a UserError unless `recorded_size`, from `label_source`, is the size of `image`.

    Boxes that were recorded for another size may or may not have been transformed with the image.
    """
    width, height = recorded_size
    if (width, height) == (image.width, image.height):
        return
    with _open_image(image.path) as pil_image:
        is_transposed = _read_orientation(pil_image) in TRANSPOSED_ORIENTATIONS
    actual_size = f"{image.width}x{image.height}"
    if is_transposed and (height, width) == (image.width, image.height):
        actual_size += " after its EXIF orientation, which the labeling tool may have ignored"
    raise UserError(
        f"{image.path} is {actual_size}. According to {label_source}, it is {width:g}x{height:g}, "
        "so the box coordinates are ambiguous."
    )


def convert_to_rgb(image: Image.Image, exif_transpose: bool = True) -> np.ndarray:
    """Return `image` as [H, W, 3] uint8 RGB, with any transparency composited onto white."""
    is_16_bit = image.mode.startswith("I;16") or _is_16_bit_pgm(image)
    if exif_transpose:
        image = ImageOps.exif_transpose(image)
    if is_16_bit:  # Image.convert would saturate at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getbbox():  # an alpha channel that is 0 everywhere is ignored
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.array(image.convert("RGB"))


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily, and convert every error inside the block to a UserError."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        with Image.open(path) as image:
            if image.mode in ("I", "F") and not _is_16_bit_pgm(image):
                raise UserError(
                    f"{path}: 32-bit pixel values have no known range. Save it with 8 or 16 bits."
                )
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: {error}") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: not a readable image.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # from decoders
        cause = getattr(error, "strerror", None) or "the image is corrupt or truncated"
        raise UserError(f"{path}: {cause}.") from None


def _is_16_bit_pgm(image: Image.Image) -> bool:
    return image.format == "PPM" and image.mode == "I"


def _read_orientation(image: Image.Image) -> int:
    """Return the orientation in EXIF alone, as browsers and OpenCV do. Pillow also reads XMP."""
    if isinstance(image, PngImageFile) and "exif" not in image.info:
        image.info["exif"] = _read_png_exif(image)
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    exif.load(image.info["exif"])
    return exif.get(ExifTags.Base.Orientation, 1)


def _read_png_exif(image: PngImageFile) -> bytes:
    """Return the eXIf chunk. Pillow finds one that follows the pixels only by decoding them."""
    with Path(os.fsdecode(image.filename)).open("rb") as file:
        file.seek(8)  # the signature
        while len(header := file.read(8)) == 8:
            length, chunk_type = struct.unpack(">I4s", header)
            if chunk_type == b"eXIf":
                return file.read(length)
            if chunk_type == b"IEND":
                break
            file.seek(length + 4, os.SEEK_CUR)  # the data and its CRC
    return b""


def compute_resized_sizes(sizes: np.ndarray, shape: tuple[int, int], resize: Resize) -> np.ndarray:
    """Return the [..., 2] (width, height) `sizes` after resizing for the input size `shape`."""
    scale = np.divide(shape, sizes)
    if resize == "letterbox":
        scale = scale.min(-1, keepdims=True)
    return np.maximum((sizes * scale).round().astype(np.int64), 1)


def resize_image(image: np.ndarray, shape: tuple[int, int], resize: Resize) -> np.ndarray:
    """Resize [H, W, 3] `image` for the input size `shape` = (width, height), without padding."""
    height, width = image.shape[:2]
    new_width, new_height = compute_resized_sizes(np.array([width, height]), shape, resize).tolist()
    # When downscaling by more than 2, bilinear interpolation skips pixels and loses thin objects.
    needs_antialiasing = width > 2 * new_width and height > 2 * new_height
    interpolation = cv2.INTER_AREA if needs_antialiasing else cv2.INTER_LINEAR
    return cv2.resize(image, (new_width, new_height), interpolation=interpolation)
