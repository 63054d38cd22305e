import shutil

import pytest

from tests.data.helpers import load_boxes, write_voc
from tests.helpers import write_image, write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset

BNDBOX = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>31</xmax><ymax>25</ymax></bndbox>"


def test_labels_pair_with_non_mask_images_of_the_same_split(tmp_path):
    root = write_voc(tmp_path / "train", [[(0, 16, 12, 32, 24)]]).parent
    write_image(root / "train/Depth/0.png")
    assert load_dataset(root).get_split("train").images[0].path.parent.name == "JPEGImages"
    shutil.copytree(root / "train/Annotations", root / "val/Annotations")
    with pytest.raises(UserError, match=r"val/Annotations/0.xml: there is no image"):
        load_dataset(root)


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("IMG1.jpg", "img1.xml"),
        ("JPEGImages/img1.jpg", "Annotations/IMG1.XML"),
        ("train/images/img1.jpg", "train/annotations/img1.jpg.xml"),
    ],
)
def test_names_match_across_case(image, label, tmp_path):
    write_image(tmp_path / image)
    write_text(
        tmp_path / label, f"<annotation><object><name>cat</name>{BNDBOX}</object></annotation>"
    )
    write_text(tmp_path / "ImageSets/Main/train.txt", "Img1")
    assert load_boxes(tmp_path) == [[11, 21, 31, 25]]
