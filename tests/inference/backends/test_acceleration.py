import threading

import pytest
import torch

from tests.helpers import load_config_with_anchors
from yolo4.inference.backends import acceleration
from yolo4.log import log_warning_once
from yolo4.probe.measurement import EAGER_CANDIDATE, measure_candidate

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _reset_warnings():
    log_warning_once.cache_clear()


@pytest.mark.parametrize("is_verified", [False, True])
def test_calls_run_eagerly_until_the_background_probe_succeeds(is_verified, monkeypatch):
    probe_finished = threading.Event()
    step_counts = []

    def wait_and_select(selector, _):
        step_counts.append(selector._run_length.step_count)
        probe_finished.wait()
        return ("inference.cuda_graphs",) if is_verified else ()

    monkeypatch.setattr(acceleration.Selector, "select", wait_and_select)
    monkeypatch.setattr(acceleration, "CudaGraphRunner", lambda *_: lambda _: "replayed")
    forward = acceleration.AdaptiveForward(lambda _: "eager", load_config_with_anchors(), 2, CPU)
    pixels = torch.zeros(1, 64, 64, 3)
    assert {forward(pixels) for _ in range(40)} == {"eager"}
    probe_finished.set()
    forward._probe_thread.join()
    assert len(step_counts) == 1
    assert forward(pixels) == ("replayed" if is_verified else "eager")
    forward._probe_thread.join()


def test_failed_capture_falls_back_to_eager_permanently(monkeypatch, capsys):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(acceleration, "CudaGraphRunner", lambda *_: raise_out_of_memory)
    forward = acceleration.AdaptiveForward(lambda _: "eager", load_config_with_anchors(), 2, CPU)
    forward._is_verified = True
    assert {forward(torch.zeros(1)) for _ in range(40)} == {"eager"}
    assert forward._probe_thread is None
    assert "inference.cuda_graphs is off: CUDA out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(("is_stale", "status"), [(False, "ok"), (True, "mismatch")])
def test_probe_detects_a_graph_with_stale_inputs(is_stale, status, monkeypatch):
    def build_runner(function, _):
        inputs = []

        def replay(pixels):
            inputs.append(pixels)
            return function(inputs[0] if is_stale else pixels)

        return replay

    monkeypatch.setattr(acceleration, "CudaGraphRunner", build_runner)
    workload = acceleration.InferenceWorkload(load_config_with_anchors("data.size=64"), 2, CPU, 1)
    _, reference = measure_candidate(workload, EAGER_CANDIDATE, None)
    measurement, _ = measure_candidate(workload, ("inference.cuda_graphs",), reference)
    assert measurement.status == status
