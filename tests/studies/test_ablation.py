import csv
import json
import shutil
import subprocess

import psutil
import pytest

import yolo4
from tests.helpers import (
    STUDY_YAML,
    build_cli_command,
    build_random_model,
    format_ap_changes,
    is_dead,
    wait_until,
    write_image,
    write_text,
)
from yolo4.config.loading import load_config
from yolo4.serialization.safetensors_io import save_weights
from yolo4.studies.ablation import estimate_remaining_seconds
from yolo4.version import VERSION

pytestmark = pytest.mark.xdist_group("studies")


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("runs/*/result.json")}


def get_runs(ablation, *factors):
    return [run for run in ablation.runs if run.variant == set(factors)]


def test_factor_without_influence_has_an_effect_of_exactly_zero(ablation):
    unused_option, no_augmentation, strict_nms, _ = ablation.effects
    assert unused_option.changes["AP"] == (2, 0, 0)
    assert unused_option.verdict == "not resolved"
    assert no_augmentation.changes["AP"].change != 0
    assert strict_nms.changes["AP"].change != 0
    directories = {run.directory for run in ablation.runs if run.variant <= {"idle"}}
    assert len(directories) == 4  # the factor has separate runs


def test_postprocessing_variants_score_the_same_final_weights(ablation, synthetic_dataset):
    baseline = get_runs(ablation)[0]
    strict_nms = get_runs(ablation, "strict")[0]
    assert baseline.directory == strict_nms.directory
    for run, overrides in ((baseline, []), (strict_nms, ["nms.iou=0.1"])):
        weights_path = run.directory / "last.safetensors"
        expected = yolo4.evaluate(weights_path, synthetic_dataset, overrides=overrides)
        assert run.score.metrics["AP"] == pytest.approx(expected["AP"], abs=1e-6)


def test_diverged_variant_is_reported_and_not_recommended(ablation):
    assert [run.status for run in get_runs(ablation, "wild")] == ["diverged", "diverged"]
    assert "wild" not in ablation.best_variant.variant
    assert ablation.effects[-1].changes["AP"].seeds == 0
    assert "Training diverged" in (ablation.folder / "report.md").read_text("utf-8")
    best_path = ablation.folder / "best.yaml"
    best_config = load_config(best_path)
    assert (best_config.train.lr, best_config.train.epochs) == ("auto", 6)
    assert best_config.data.path
    assert ("UNTESTED" in best_path.read_text()) != ablation.best_variant.is_tested


def test_factor_names_are_escaped_in_every_report(ablation):
    def read_report(name):
        return (ablation.folder / name).read_text("utf-8")

    html = read_report("report.html")
    assert "<b>" not in html
    assert "=still &lt;b&gt;&amp;" in html
    assert "://" not in html
    assert r"=still \textless{}b\textgreater{}\&\_\$x\$" in read_report("report.tex")
    assert r"\checkmark" in read_report("report.tex")
    assert r"=still \<b\>\&\_" in read_report("report.md")
    assert list(csv.reader(read_report("effects.csv").splitlines()))[2][0].startswith("'=still")


def test_study_records_its_release(ablation):
    assert json.loads((ablation.folder / "study.json").read_text())["release"] == VERSION


def test_rerun_trains_only_new_runs(
    ablation, study_file, synthetic_dataset, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("yolo4.studies.profiling.estimate_training_seconds", lambda *_: 60)
    directory = shutil.copytree(ablation.folder, tmp_path / "out")
    data = shutil.copytree(synthetic_dataset, tmp_path / "data")
    expected_mtimes = get_result_mtimes(directory)
    rerun = yolo4.ablate(study_file, data, out=directory)
    assert format_ap_changes(rerun) == format_ap_changes(ablation)
    assert get_result_mtimes(directory) == expected_mtimes

    def list_pending_runs(path, *overrides):
        """Return the number of runs to train, and whether there was a warning about retraining."""
        yolo4.ablate(path, data, out=directory, overrides=overrides, dry_run=True, parallel=1)
        output = capsys.readouterr()
        return int(output.out.splitlines()[-1].split()[0]), "trained again" in output.err

    assert list_pending_runs(study_file, "seeds=3") == (4, False)
    assert list_pending_runs(study_file, "train.loggers=off") == (0, False)
    extended_yaml = STUDY_YAML + "  soft: {nms.kind: soft_linear}\n  giou: {loss.box: giou}\n"
    assert list_pending_runs(write_text(tmp_path / "extended.yaml", extended_yaml)) == (2, False)
    write_image(data / "val/images/00001.jpg", 256, 256)
    assert list_pending_runs(study_file) == (8, True)


@pytest.mark.parametrize("worker_count", [1, 2, 5, 20])
def test_remaining_time_accounts_for_concurrent_runs(worker_count):
    end_times = [60 * (index // worker_count + 1) for index in range(12)]
    for finished_count, now in enumerate(end_times, 1):
        actual = estimate_remaining_seconds(now, finished_count, len(end_times), worker_count)
        assert actual == pytest.approx(end_times[-1] - now)


@pytest.mark.slow
def test_killed_study_resumes_to_the_same_table(ablation, study_file, synthetic_dataset, tmp_path):
    directory = tmp_path / "out"
    command = build_cli_command(
        "ablate", study_file, "--data", synthetic_dataset, "--out", directory, "--parallel", 1
    )
    with subprocess.Popen(command) as process:
        wait_until(
            lambda: get_result_mtimes(directory) and list(directory.glob("runs/*/checkpoint.pt"))
        )
        workers = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: all(map(is_dead, workers)), 20)
    resumed = yolo4.ablate(study_file, synthetic_dataset, out=directory, parallel=1)
    assert format_ap_changes(resumed) == format_ap_changes(ablation)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("factors:\n  a: {augment.mosaik: 1}", "line 2: unknown key augment.mosaik. Did you mean"),
        ("factors:\n  a: {loss.box: x}", "line 2: loss.box is 'x'.*in the variant a"),
        ("factors:\n  a: {train.cmbn: on}", "needs train.accumulate.*in the variant a"),
        ("factors:\n  a: {seed: 3}", "line 2: seed must be the same for all"),
        ("factors:\n  a: {augment.albumentations: [Nope]}", "Nope"),
        ("factors:\n  a: {loss.teacher: missing}", "missing: no such file"),
        ("design: grid\nfactors: {a: {loss.box: iou}, b: {loss.box: mse}}", "a and b both set"),
        (
            "factors:\n a: {on: {nms.iou: 1}, off: {nms.iou: 0}}\n"
            " b: {on: {nms.iou: 1}, off: {nms.iou: 1}}",
            "a different `off` value",
        ),
        ("design: latin\nfactors: {a: {loss.box: iou}}", "line 1: design: input should be"),
        (
            "sedes: 3\nfactors: {a: {loss.box: iou}}",
            "line 1: unknown key sedes. Did you mean seeds",
        ),
        ("seeds: [1, 1]\nfactors: {a: {loss.box: iou}}", "seeds must be distinct"),
        ("rows: [[], [b]]\nfactors: {a: {loss.box: iou}}", "b is not a factor"),
        ("seeds: 9000\nfactors: {a: {loss.box: iou}}", "18,000 runs exceed the limit"),
        ("seeds: 2", "factors: field required"),
    ],
)
def test_invalid_study_is_rejected_before_training(text, message, synthetic_dataset, tmp_path):
    path = write_text(tmp_path / "study.yaml", text)
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.ablate(path, synthetic_dataset, out=tmp_path / "out")
    assert not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("report.md", "notes", "is not a study"),
        ("study.json", "{", "study.json is corrupt"),
        ("study.json", '{"yolo4_format": 99}', "Upgrade yolo4"),
        ("study.json", '{"yolo4_format": 1, "kind": "tune"}', "output of `yolo4 tune`"),
        ("study.json", '{"yolo4_format": 1, "kind": "ablate", "release": "x"}', "is corrupt"),
        ("study.json", '{"yolo4_format": 1, "kind": "ablate", "release": "10.0.0"}', "Upgrade"),
    ],
)
def test_incompatible_output_directory_is_rejected(
    name, content, message, study_file, synthetic_dataset, tmp_path
):
    path = write_text(tmp_path / name, content)
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.ablate(study_file, synthetic_dataset, out=tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_output_directory_inside_the_data_is_rejected(study_file, synthetic_dataset):
    with pytest.raises(yolo4.UserError, match="inside the data"):
        yolo4.ablate(study_file, synthetic_dataset, out=synthetic_dataset / "train/images/out")


def test_weights_that_change_the_model_of_some_variants_are_rejected(synthetic_dataset, tmp_path):
    save_weights(build_random_model("model.neck.context=none"), tmp_path / "w.safetensors")
    path = write_text(tmp_path / "study.yaml", "factors: {a: {train.weights: w.safetensors}}")
    with pytest.raises(yolo4.UserError, match=r"model.neck.context differs .* \(none, spp\)"):
        yolo4.ablate(path, synthetic_dataset)
