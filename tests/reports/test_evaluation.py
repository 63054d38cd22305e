import csv

import pytest

import yolo4


def test_eval_writes_reports_and_a_threshold_that_reproduces_its_f1(trained_run, tmp_path):
    data = trained_run.folder / "data"
    metrics = yolo4.evaluate(trained_run, data, out=tmp_path)
    assert metrics["AP50_voc"] == pytest.approx(metrics["AP50"], abs=0.02)
    overrides = {"nms.score": metrics["best_f1"]["score"]}
    thresholded = yolo4.evaluate(trained_run, data, overrides=overrides)
    assert thresholded["best_f1"]["F1"] == pytest.approx(metrics["best_f1"]["F1"])
    assert "triangle" in (tmp_path / "report.html").read_text("utf-8")
    rows = list(csv.DictReader((tmp_path / "classes.csv").read_text().splitlines()))
    assert float(rows[0]["AP"]) == metrics["per_class"]["disc"]["AP"]
