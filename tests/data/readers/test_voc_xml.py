import pytest

from tests.data.helpers import count_issues, load_boxes
from tests.helpers import write_image, write_text
from yolo4 import UserError
from yolo4.data.load import load_dataset

BNDBOX = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>31</xmax><ymax>25</ymax></bndbox>"
FIELDS = f"<name>cat</name>{BNDBOX}"


OBJECT = f"<object>{FIELDS}</object>"
BOX = [11, 21, 31, 25]


ROTATION = (
    "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
)


def write_annotation(root, body):
    write_image(root / "a.png")
    write_text(root / "a.xml", f"<annotation>{body}</annotation>")
    return root


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"<objects>{OBJECT}</objects>", [BOX]),
        (f"<outputs><object><item>{FIELDS}</item></object></outputs>", [BOX]),
        ("<outputs><object></object></outputs>", []),
        (f"<Object>{FIELDS}</Object>", [BOX]),
        (f"<object>{FIELDS}{BNDBOX.replace('11', '5')}</object>", [BOX, [5, 21, 31, 25]]),
        (f"<object>{FIELDS}{OBJECT.replace('11', '5')}</object>", [BOX, [5, 21, 31, 25]]),
        (f"<object>{FIELDS}{ROTATION}</object>", [[19, 13, 23, 33]]),
        (f"<source><database>The VOC2007 Database</database></source>{OBJECT}", [[10, 20, 31, 25]]),
        (f"<source><database>Unknown</database></source>{OBJECT}", [BOX]),
    ],
)
def test_objects_are_parsed_in_each_variant(body, expected, tmp_path):
    assert load_boxes(write_annotation(tmp_path, body)) == expected


def test_floats_parts_difficult_flags_and_a_stale_header_are_accepted(tmp_path):
    def format_box(x):
        return f"<bndbox><xmin>{x}</xmin><ymin>2</ymin><xmax>30.5</xmax><ymax>40</ymax></bndbox>"

    write_image(tmp_path / "a.png")
    write_text(
        tmp_path / "a.xml",
        "<annotation><filename>b.jpg</filename><size><width>0</width><height>0</height></size>"
        f"<object><part><name>hand</name>{format_box(9)}</part><name>person</name>{format_box(1.5)}</object>"
        f"<object><name>person</name><difficult>1</difficult>{format_box(3)}</object></annotation>",
    )
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["person"] and dataset.get_split("train").crowd.tolist() == [
        False,
        True,
    ]
    assert load_boxes(tmp_path) == [[1.5, 2, 30.5, 40], [3, 2, 30.5, 40]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<frame><box left="1" top="2"/></frame>', "a.xml: <box> is not in an object"),
        ("<object><name>cat</name><polygon/></object>", "a.xml, object 1: no <bndbox>"),
        (f"<item>{BNDBOX}</item>", "a.xml, object 1: no <name>"),
        ("<object><label>cat</label><x>1</x></object>", "a.xml, object 1: no <name>"),
    ],
)
def test_unknown_geometry_is_not_background(body, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_dataset(write_annotation(tmp_path, body))


def test_whitespace_variants_are_one_class(tmp_path):
    names = ("wild cat", "wild\u00a0cat", "wild\n  cat")
    write_annotation(tmp_path, "".join(OBJECT.replace("cat", name) for name in names))
    assert load_dataset(tmp_path).classes == ["wild cat"]


def test_parts_are_reported(tmp_path):
    write_annotation(tmp_path, f"<object>{FIELDS}<part>{FIELDS}</part></object>")
    assert load_boxes(tmp_path) == [BOX] and count_issues(tmp_path)["object_part"] == 1
