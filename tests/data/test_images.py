import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import yolo4
from tests.data.helpers import LABEL_LINE, LABEL_LINE_BOXES, load_boxes, write_coco, write_voc
from tests.helpers import write_image, write_text
from yolo4 import UserError
from yolo4.data.dataset import ImageInfo
from yolo4.data.images import read_image, read_image_header, resize_image


def write_labels(root):
    write_text(root / "classes.txt", "cat\ndog")
    write_text(root / "a.txt", LABEL_LINE)
    return root


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_pixels_and_header_follow_the_exif_orientation(suffix, orientation, tmp_path):
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 32, 16))
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path := tmp_path / f"é{suffix}", exif=exif, quality=100)
    image.info["exif"] = exif.tobytes()
    expected = ImageOps.exif_transpose(image)
    assert np.abs(read_image(path) - np.asarray(expected, float)).mean() < 6
    assert read_image_header(path) == ImageInfo(path, *expected.size)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_png_exif_chunk_after_the_pixel_data_is_applied(mode, tmp_path):
    path = write_image(tmp_path / "a.png")
    Image.open(path).convert(mode).save(path)
    stored = read_image(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    content = path.read_bytes()
    path.write_bytes(content[:-12] + chunk + content[-12:])
    assert read_image_header(path) == ImageInfo(path, 48, 64)
    assert np.array_equal(read_image(path), np.rot90(stored, -1))


@pytest.mark.parametrize("write", [write_voc, write_coco])
def test_labels_that_ignore_the_exif_orientation_are_rejected(write, tmp_path):
    root = write(tmp_path, [[(0, 1, 1, 9, 9)]])
    (image,) = root.rglob("*.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(image).save(image, exif=exif)
    (file,) = [*root.rglob("*.xml"), *root.rglob("*.json")]
    size = "<size><width>64</width><height>48</height></size>"
    text = file.read_text().replace("<object>", size + "<object>")
    write_text(file, text.replace('"file_name"', '"width": 64, "height": 48, "file_name"'))
    with pytest.raises(
        UserError, match=r"0.png is 48x64 after its EXIF orientation, .* it is 64x48"
    ):
        yolo4.train("small", root, overrides=["data.size=64"])


@pytest.mark.parametrize("suffix", [".avif", ".jp2", ".j2k", ".ppm", ".mpo"])
def test_formats_are_read_in_rgb(suffix, tmp_path):
    Image.new("RGB", (64, 48), (200, 40, 90)).save(path := tmp_path / f"a{suffix}")
    assert load_boxes(write_labels(tmp_path)) == LABEL_LINE_BOXES
    assert np.abs(read_image(path) - np.array([200, 40, 90])).max() <= 3


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", ".jpg"),
        ("P", ".png"),
        ("LA", ".png"),
        ("RGBA", ".png"),
        ("CMYK", ".jpg"),
        ("1", ".bmp"),
    ],
)
def test_every_pillow_mode_is_converted_to_rgb(mode, suffix, tmp_path):
    image = Image.new("RGB", (32, 32), (200, 40, 90)).convert(mode)
    image.save(path := tmp_path / f"a{suffix}", quality=100)
    assert np.abs(read_image(path) - np.asarray(image.convert("RGB"), float)).max() <= 2


def test_16_bit_values_are_scaled_and_transparency_is_white(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "uint16.png")
    assert (read_image(tmp_path / "uint16.png") == 128).all()
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(
        tmp_path / "rgba.png"
    )
    assert read_image(tmp_path / "rgba.png")[0, :, 0].tolist() == [0, 255]
    Image.fromarray(np.ones((4, 4), np.float32)).save(tmp_path / "float.tif")
    with pytest.raises(UserError, match="no known range"):
        read_image(tmp_path / "float.tif")


def test_16_bit_pgm_is_scaled(tmp_path):
    path = tmp_path / "a.pgm"
    path.write_bytes(b"P5 2 1 65535\n\x80\x00\xff\xff")
    assert read_image(path)[0, :, 0].tolist() == [128, 255]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_jpeg_or_png_is_named_in_the_error(suffix, tmp_path):
    path = write_image(tmp_path / f"partial{suffix}", 200, 200)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"partial{suffix}: .*corrupt or truncated"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".avif", ".jp2", ".ppm"])
def test_truncated_file_of_another_format_is_named_in_the_error(suffix, tmp_path):
    path = write_image(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"a{suffix}: "):
        read_image(path)


def test_letterbox_keeps_the_aspect_ratio_and_stretch_does_not():
    image = np.zeros((100, 400, 3), np.uint8)
    assert resize_image(image, (128, 64), "letterbox").shape == (32, 128, 3)
    assert resize_image(image, (128, 64), "stretch").shape == (64, 128, 3)
