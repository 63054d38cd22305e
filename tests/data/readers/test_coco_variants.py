import numpy as np
import pytest

from tests.data.helpers import load_boxes, write_coco_labels
from tests.helpers import write_image
from yolo4 import UserError
from yolo4.data.load import load_dataset

POLYGON = [4, 6, 30, 8, 20, 40]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"bbox": [], "segmentation": [POLYGON]}, [4, 6, 30, 40]),
        ({"bbox": None, "segmentation": POLYGON}, [4, 6, 30, 40]),
        ({"bbox": [0] * 4, "segmentation": [POLYGON, [40, 9, 50, 9, 45, 12]]}, [4, 6, 50, 40]),
        ({"bbox": [20, 20, 20, 4], "attributes": {"rotation": 270}}, [28, 12, 32, 32]),
        (
            {"bbox": [20, 20, 20, 4], "attributes": {"rotation": "-30"}},
            [20.34, 15.27, 39.66, 28.73],
        ),
        ({"attributes": {"rotation": 0.0}, "segmentation": {"counts": "x"}}, [1, 2, 4, 6]),
        ({"attributes": ["red"]}, [1, 2, 4, 6]),
    ],
)
def test_polygons_and_rotated_boxes_give_bounding_boxes(annotation, expected, tmp_path):
    write_image(tmp_path / "a.png")
    write_coco_labels(tmp_path / "labels.json", ["a.png"], **annotation)
    np.testing.assert_allclose(load_boxes(tmp_path), [expected], atol=0.01)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"bbox": [], "segmentation": {"counts": "x"}}, "bbox is empty"),
        ({"bbox": [1, 2, 3, 4, 5]}, "bbox has 5 values"),
        ({"attributes": {"rotation": "left"}}, "rotation is 'left'"),
    ],
)
def test_invalid_annotation_error_names_its_index(annotation, message, tmp_path):
    write_coco_labels(tmp_path / "labels.json", ["a.png"], **annotation)
    with pytest.raises(UserError, match=rf"labels.json: .*{message}.*annotations\[0\]"):
        load_dataset(tmp_path)
