import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from yolo4.data.images import compute_resized_sizes, read_image_header
from yolo4.data.reduced_jpeg import read_reduced_jpeg

INPUT_SIZE = (64, 64)


def write_gradient(path, width, height, orientation=1, mode="RGB"):
    """Red and green are linear in x and y, so a color error is a position error."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    pixels = np.dstack([x, y, np.full_like(x, 40)]).round().astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).convert(mode).save(path, exif=exif, quality=100, subsampling=0)
    return read_image_header(path)


def read_resized(image, resize="letterbox"):
    size = compute_resized_sizes(np.array([image.width, image.height]), INPUT_SIZE, resize)
    return read_reduced_jpeg(image, size), tuple(size)


@given(
    st.integers(140, 1300),
    st.integers(140, 1300),
    st.integers(1, 8),
    st.sampled_from(["letterbox", "stretch"]),
    st.sampled_from(["RGB", "L"]),
)
def test_equals_pillows_full_decode(tmp_path_factory, width, height, orientation, resize, mode):
    path = tmp_path_factory.getbasetemp() / "gradient.jpg"
    actual, size = read_resized(write_gradient(path, width, height, orientation, mode), resize)
    with Image.open(path) as image:
        transposed = ImageOps.exif_transpose(image).convert("RGB")
    expected = np.array(transposed.resize(size, Image.Resampling.BOX))
    assert actual.shape == expected.shape
    # One output pixel is at least 4 levels, so the mean bounds the shift to a fraction of a pixel.
    error = actual.astype(int) - expected
    assert np.abs(error).max() <= 3 and np.abs(error.mean((0, 1))).max() < 1


def test_unsupported_images_return_none(tmp_path):
    valid_image = write_gradient(tmp_path / "valid.jpg", 600, 400)
    truncated = write_gradient(tmp_path / "truncated.jpg", 600, 400)
    truncated.path.write_bytes(truncated.path.read_bytes()[:3000])
    images = [
        write_gradient(tmp_path / "small.jpg", 128, 100),
        write_gradient(tmp_path / "large.png", 600, 400),
        write_gradient(tmp_path / "cmyk.jpg", 600, 400, mode="CMYK"),
        valid_image._replace(width=400, height=600),
        truncated,
    ]
    assert [read_resized(image)[0] for image in images] == [None] * len(images)


@pytest.mark.parametrize("width", [257, 519, 1025])
def test_thin_line_keeps_its_brightness(tmp_path, width):
    pixels = np.zeros((width, width, 3), np.uint8)
    pixels[:, width // 2] = 255
    Image.fromarray(pixels).save(tmp_path / "line.jpg", quality=100)
    actual, _ = read_resized(read_image_header(tmp_path / "line.jpg"))
    assert actual[32, :, 0].sum() == pytest.approx(255 * 64 / width, rel=0.4)
