import json

import pytest

from yolo4.data.classes import (
    COCO_CLASSES,
    get_default_category_ids,
    make_placeholder_names,
    match_classes,
)


def test_darknet_names_match_coco_categories(reference_data):
    labels = json.loads(
        (reference_data / "data/coco/annotations/instances_val2017.json").read_text()
    )
    ids, names = zip(*((row["id"], row["name"]) for row in labels["categories"]), strict=True)
    darknet = (reference_data / "darknet/coco.names").read_text().splitlines()
    assert (list(names), list(ids)) == (COCO_CLASSES, get_default_category_ids(darknet))
    assert match_classes(darknet, names) == dict(zip(darknet, names, strict=True))


@pytest.mark.parametrize(
    ("source_names", "target_names", "expected"),
    [
        (["Big_Cat", "dog"], ["big cat"], {"Big_Cat": "big cat"}),
        (["sofa", "couch"], ["couch"], {"couch": "couch"}),
        (["ab"], ["AB", "Ab"], {}),
        (["a", "A"], ["A", "a"], {"a": "a", "A": "A"}),
        (make_placeholder_names(2), ["x", "y"], {"class 0": "x", "class 1": "y"}),
        (make_placeholder_names(2), ["x", "y", "z"], {}),
    ],
)
def test_names_match_only_if_unambiguous(source_names, target_names, expected):
    assert match_classes(source_names, target_names) == expected
