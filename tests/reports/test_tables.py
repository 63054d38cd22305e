import math

from yolo4.reports.tables import Table


def test_csv_escapes_formulas_but_not_negative_numbers():
    table = Table(["a", "b", "c"], [["=1+1", -0.5, math.nan]])
    assert table.to_csv() == b"a,b,c\r\n'=1+1,-0.5,\r\n"


def test_text_aligns_columns_by_display_width():
    table = Table(["class", "AP"], [["猫", 1], ["a\nb", 0.25]])
    assert table.to_text().splitlines() == ["class    AP", "猫        1", "a b    0.25"]
