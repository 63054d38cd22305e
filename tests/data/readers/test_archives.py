import shutil
import zipfile

import pytest

import yolo4
from tests.data.helpers import count_images_and_boxes, load_boxes
from yolo4 import UserError
from yolo4.data.load import load_dataset


def test_zipped_exports_load_like_their_directories(reference_data, tmp_path):
    for directory in filter(
        lambda path: path.is_dir(), (reference_data / "data/exports").iterdir()
    ):
        shutil.copytree(directory, tmp_path / directory.name / "my test set")
        archive = shutil.make_archive(tmp_path / directory.name, "zip", tmp_path / directory.name)
        unzipped, zipped = load_dataset(directory), load_dataset(archive)
        assert unzipped.classes == zipped.classes and count_images_and_boxes(
            unzipped
        ) == count_images_and_boxes(zipped)
        assert load_boxes(directory) == load_boxes(archive) and yolo4.check(archive).usable


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("../out.txt", 1, "outside the archive's root"),
        ("..\\out.txt", 1, "outside the archive's root"),
        ("a/" * 70 + "b", 1, "64 levels"),
        ("zeros.txt", 260 << 20, "exceed the limit"),
    ],
    ids=["up", "backslash", "deep", "bomb"],
)
def test_archive_outside_its_root_or_limits_is_rejected(name, size, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path / "a.zip")
