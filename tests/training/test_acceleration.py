import gc
import json
import weakref

import pytest
import torch

import yolo4
from tests.helpers import FAST_OVERRIDES, load_config_with_anchors, run_command, train_small_model
from tests.training.faulty_workload import FAULT_ENV, FaultyWorkload
from tests.training.helpers import CLASSES, CPU, have_equal_weights, train_until_interrupted
from yolo4.config.schema import TrainConfig
from yolo4.data.load import load_dataset
from yolo4.log import log_warning_once
from yolo4.probe import measurement
from yolo4.probe.measurement import EAGER_CANDIDATE, ProbeResult, measure_candidate
from yolo4.probe.process import ProbeProcess
from yolo4.training import acceleration
from yolo4.training.objective import Objective
from yolo4.training.train_step import TrainStep
from yolo4.training.workload import TrainingWorkload

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture(autouse=True)
def _reset_warnings():
    log_warning_once.cache_clear()


@pytest.fixture
def _probe_short_runs(monkeypatch):
    original = acceleration.list_accelerations

    def list_free_accelerations(*arguments):
        return [each._replace(expected_cost_seconds=0) for each in original(*arguments)]

    monkeypatch.setattr(acceleration, "list_accelerations", list_free_accelerations)


def build_workload(workload_type, data, *overrides):
    config = load_config_with_anchors(*FAST_OVERRIDES, *overrides)
    return workload_type(config, load_dataset(data).get_split("train"), CLASSES, CPU, 4)


def test_accelerations_default_to_auto():
    config = load_config_with_anchors()
    settings = [each.setting for each in acceleration.list_accelerations(config.train, CPU)]
    assert settings == ["auto"] * 3 and config.inference.cuda_graphs == "auto"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ""),
        (["train.cuda_graphs=on"], "train.cuda_graphs is not used"),
        (["train.compile=on", "train.sync_bn=on"], "train.compile is not used"),
    ],
)
def test_unavailable_acceleration_is_reported(
    synthetic_dataset, overrides, expected, capsys, monkeypatch
):
    monkeypatch.delattr(ProbeProcess, "measure")  # a short run starts no probe
    train_small_model(synthetic_dataset, None, "train.epochs=1", *overrides)
    assert capsys.readouterr().err.removeprefix("note: ").partition(":")[0] == expected


def test_compile_is_not_probed_for_varying_input_sizes():
    for setting, is_available in (("auto", False), ("on", True)):
        config = TrainConfig(random_shapes=0.4, compile=setting)
        *_, compile_option = acceleration.list_accelerations(config, CPU)
        assert (not compile_option.unavailable_reason) == is_available


@pytest.mark.parametrize(
    ("fault", "output"),
    [
        ("gradient_scale", "gradient_norms"),
        ("gradient_order", "gradients"),
        ("batch_norm", "batch_norm_means"),
        ("stale_input", "gradient"),
    ],
)
def test_wrong_training_step_is_a_mismatch(synthetic_dataset, fault, output, monkeypatch):
    monkeypatch.setenv(FAULT_ENV, fault)
    monkeypatch.setattr(measurement, "MIN_ROUND_SECONDS", 0)
    workload = build_workload(FaultyWorkload, synthetic_dataset)
    _, reference = measure_candidate(workload, EAGER_CANDIDATE, None)
    result, _ = measure_candidate(workload, ("train.compile",), reference)
    assert result.status == "mismatch" and output in result.message


@pytest.mark.parametrize("recipe", ["small", pytest.param("yolov4", marks=pytest.mark.slow)])
def test_rounding_errors_of_bf16_are_within_the_tolerances(synthetic_dataset, recipe):
    split = load_dataset(synthetic_dataset).get_split("train")
    outputs = []
    for precision in ("bf16", "fp32"):
        overrides = ["model.width=0.25", "data.size=128", f"train.precision={precision}"]
        workload = TrainingWorkload(
            load_config_with_anchors(*overrides, recipe=recipe), split, CLASSES, CPU, 4
        )
        outputs.append(workload.run(EAGER_CANDIDATE).outputs)
    for name, tolerance in workload.tolerances.items():
        assert measurement.compute_relative_error(outputs[0][name], outputs[1][name]) < tolerance


@pytest.mark.slow
@pytest.mark.usefixtures("_probe_short_runs")
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("gradient_scale", "differs from eager"),
        ("crash", "crashed"),
        ("hang", "did not finish"),
        ("slow", None),
    ],
)
def test_run_finishes_eagerly_after_a_faulty_probe(
    synthetic_dataset, baseline_run, fault, warning, monkeypatch, capsys
):
    monkeypatch.setenv(FAULT_ENV, fault)
    monkeypatch.setattr(acceleration, "TrainingWorkload", FaultyWorkload)
    measure = ProbeProcess.measure

    def measure_with_short_timeout(process, candidate, timeout_seconds):
        return measure(process, candidate, 1 if candidate and fault == "hang" else timeout_seconds)

    monkeypatch.setattr(ProbeProcess, "measure", measure_with_short_timeout)
    assert have_equal_weights(baseline_run, train_small_model(synthetic_dataset, None))
    stdout, stderr = capsys.readouterr()
    assert "Accelerated" not in stdout and len(stderr.splitlines()) == (1 if warning else 0)
    assert not warning or (warning in stderr and "train.compile is off" in stderr)


@pytest.mark.usefixtures("_probe_short_runs")
@pytest.mark.parametrize("compiled_seconds", [0.5, 2])
def test_faster_candidate_is_used_and_a_resumed_cpu_run_keeps_the_choice(
    synthetic_dataset, compiled_seconds, tmp_path, cache_directory, monkeypatch
):
    compile_calls = []
    step_seconds = {(): 1, ("train.compile",): compiled_seconds}
    monkeypatch.setattr(Objective, "compile", lambda objective: compile_calls.append(objective))
    monkeypatch.setattr(
        ProbeProcess, "measure", lambda _, key, __: ProbeResult("ok", "", {}, step_seconds[key])
    )
    train_until_interrupted(synthetic_dataset, tmp_path, 4)
    for path in cache_directory.rglob("*.json"):
        path.unlink()
    step_seconds["train.compile",] = 1 / compiled_seconds
    yolo4.train(resume=tmp_path)
    assert len(compile_calls) == (2 if compiled_seconds < 1 else 0)


def test_finished_run_releases_its_train_step(synthetic_dataset, monkeypatch):
    """On a GPU it holds the memory pool of its CUDA graphs."""
    references = []
    accelerate = TrainStep.accelerate

    def record_reference(train_step, options):
        references.append(weakref.ref(train_step))
        accelerate(train_step, options)

    monkeypatch.setattr(TrainStep, "accelerate", record_reference)
    gc.disable()
    try:
        train_small_model(synthetic_dataset, None)
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_doctor_verifies_and_times_real_torch_compile():
    model = ["model.backbone.kind=tiny", "model.neck.kind=none", "model.neck.context=none"]
    process = run_command("doctor", "--json", *FAST_OVERRIDES, *model, "drop.dropout=on")
    assert process.returncode == 0, process.stderr
    rows = json.loads(process.stdout)["accelerations"]
    eager, compiled = (row for row in rows if row["workload"] == "training" and row["step_seconds"])
    assert (compiled["candidate"], compiled["status"]) == ("compile", "ok")
    assert compiled["relative_errors"].keys() == TrainingWorkload.tolerances.keys()
    is_faster = compiled["step_seconds"] <= 0.95 * eager["step_seconds"]
    assert (compiled["selected"], eager["selected"]) == (is_faster, not is_faster)


@pytest.mark.slow
def test_doctor_prints_the_machine_and_every_acceleration():
    process = run_command("doctor", *FAST_OVERRIDES, "train.compile=off")
    assert process.returncode == 0, process.stderr
    for fact in (f"torch: {torch.__version__}", "cores: ", "available_shared_memory: "):
        assert fact in process.stdout
    table = [line.split("|")[1:4] for line in process.stdout.splitlines() if line.startswith("|")]
    assert [" ".join(" ".join(cells).split()) for cells in table[2:]] == [
        "training eager ok",
        "training cuda_graphs unavailable",
        "training kernels unavailable",
        "training compile off",
        "inference eager ok",
        "inference cuda_graphs unavailable",
    ]
