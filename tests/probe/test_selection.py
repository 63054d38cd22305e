import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.helpers import is_dead, wait_until, write_text
from tests.probe.workloads import FakeWorkload, make_accelerations
from yolo4.log import log_warning_once
from yolo4.probe import cache
from yolo4.probe.measurement import ProbeResult
from yolo4.probe.selection import RunLength, Selector

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def workload(tmp_path):
    log_warning_once.cache_clear()
    return FakeWorkload(tmp_path / "log.txt")


def store_results(workload, **results):
    probe_cache = cache.ProbeCache(workload)
    with probe_cache.lock(1):
        for name, result in results.items():
            probe_cache.store(() if name == "eager" else (name,), result)


def make_result(step_seconds, startup_seconds=0):
    return ProbeResult("ok", step_seconds=step_seconds, startup_seconds=startup_seconds)


@pytest.mark.slow
def test_each_failing_candidate_logs_one_warning_and_results_are_cached(workload, capsys):
    accelerations = make_accelerations("wrong", "fast", "crash", "slow", "error", "also_fast")
    assert Selector(workload, RunLength()).select(accelerations) == ("also_fast", "fast")
    assert capsys.readouterr().err.splitlines() == [
        "note: wrong is off: in its probe, it differs from eager PyTorch in loss by 0.1 "
        "(tolerance 0.01).",
        "note: crash is off: in its probe, it crashed with exit code -9.",
        "note: error is off: in its probe, it raised RuntimeError: illegal memory access.",
    ]
    trials = workload.read_log()
    assert Selector(workload, RunLength()).select(accelerations) == ("also_fast", "fast")
    assert workload.read_log() == trials


@pytest.mark.slow
def test_hanging_candidate_is_killed_within_the_runs_time_limit(workload, capsys):
    store_results(workload, eager=make_result(1), fast=make_result(0.5))
    children = set(psutil.Process().children())
    selector = Selector(workload, RunLength(time_limit_seconds=20))
    assert selector.select(make_accelerations("hang", "fast")) == ("fast",)
    assert "hang is off: in its probe, it did not finish within 10 s" in capsys.readouterr().err
    assert set(psutil.Process().children()) <= children
    assert cache.ProbeCache(workload).load(("hang",)) is None  # a longer run may wait longer


def test_nan_is_a_mismatch_and_startup_is_measured(workload):
    selector = Selector(workload, RunLength(step_count=10))
    assert selector.select(make_accelerations("costly", "nan")) == ()
    results = dict(selector.records)
    assert results["costly",].startup_seconds >= 1 and results["nan",].status == "mismatch"


@pytest.mark.parametrize(
    ("run_length", "step_seconds", "is_selected"),
    [
        (RunLength(step_count=100), 0.5, True),
        (RunLength(step_count=30), 0.5, False),
        (RunLength(time_limit_seconds=100), 0.5, True),
        (RunLength(step_count=100, time_limit_seconds=30), 0.5, False),
        (RunLength(), 0.99, False),
    ],
)
def test_candidate_must_amortize_its_startup(workload, run_length, step_seconds, is_selected):
    store_results(workload, eager=make_result(1), fast=make_result(step_seconds, 20))
    accelerations = make_accelerations("fast", expected_cost_seconds=1e6)
    assert bool(Selector(workload, run_length).select(accelerations)) == is_selected
    assert not workload.read_log()


@pytest.mark.parametrize("run_length", [RunLength(100, 0.1), RunLength(time_limit_seconds=25)])
def test_short_run_does_not_probe(workload, run_length):
    accelerations = make_accelerations("fast", expected_cost_seconds=10)
    assert Selector(workload, run_length).select(accelerations) == ()
    assert not workload.read_log()


def test_explicit_settings_are_not_probed(workload):
    accelerations = make_accelerations("slow", setting="on")
    accelerations += make_accelerations("fast", setting="off")
    assert Selector(workload, RunLength()).select(accelerations) == ("slow",)
    assert not workload.read_log()


@pytest.mark.parametrize("other_result", [ProbeResult("crash", "it crashed"), make_result(2)])
def test_candidate_is_rejected_unless_every_rank_accepts_it(workload, other_result):
    store_results(workload, eager=make_result(1), fast=make_result(0.5))
    # The other rank's contributions: available, worth probing, two results, an improvement.
    replies = iter([True, True, make_result(1), other_result, False])
    distributed = SimpleNamespace(all_gather_object=lambda value: [value, next(replies)])
    assert Selector(workload, RunLength(), distributed).select(make_accelerations("fast")) == ()


def test_cache_depends_on_the_environment_and_the_workload(workload, monkeypatch):
    store_results(workload, fast=make_result(1))
    assert cache.ProbeCache(workload).load(("fast",)) == make_result(1)
    assert cache.ProbeCache(FakeWorkload(workload.log_path, "other")).load(("fast",)) is None
    monkeypatch.setattr(cache, "describe_environment", lambda _: {"driver": "newer"})
    assert cache.ProbeCache(workload).load(("fast",)) is None


def test_corrupt_results_and_old_failures_are_ignored(workload, cache_directory):
    store_results(workload, eager=make_result(1), fast=make_result(1), crash=ProbeResult("crash"))
    next(cache_directory.rglob("fast.json")).write_text("{")
    for path in cache_directory.rglob("*.json"):
        os.utime(path, (time.time() - 2 * 24 * 3600,) * 2)
    results = list(map(cache.ProbeCache(workload).load, [(), ("fast",), ("crash",)]))
    assert results == [make_result(1), None, None]


@pytest.mark.slow
def test_probe_works_without_a_cache_directory(workload, cache_directory):
    cache_directory.write_text("a file blocks the directory")
    assert Selector(workload, RunLength()).select(make_accelerations("fast")) == ("fast",)


@pytest.mark.slow
def test_output_of_a_startup_hook_is_ignored(workload, tmp_path, monkeypatch):
    write_text(
        tmp_path / "sitecustomize.py", "print('a banner\\nwithout an end', end='', flush=True)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert Selector(workload, RunLength()).select(make_accelerations("fast")) == ("fast",)


def test_subprocess_that_cannot_start_logs_one_warning(workload, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", "no-such-python")
    assert Selector(workload, RunLength()).select(make_accelerations("fast", "slow")) == ()
    assert capsys.readouterr().err.count("the subprocess did not start") == 1
    assert cache.ProbeCache(workload).load(()) is None


def test_wait_for_another_ranks_probe_counts_toward_the_timeout(workload, capsys):
    store_results(workload, eager=make_result(1))
    with cache.ProbeCache(workload).lock(1):
        Selector(workload, RunLength(time_limit_seconds=2)).select(make_accelerations("hang"))
    assert "did not finish within 0 s" in capsys.readouterr().err


@pytest.mark.slow
def test_hanging_subprocess_exits_when_its_parent_is_killed(workload):
    script = (
        "import sys, pathlib; from tests.probe.workloads import FakeWorkload;"
        "from yolo4.probe.process import ProbeProcess;"
        "ProbeProcess(FakeWorkload(pathlib.Path(sys.argv[1]))).measure(('hang',), 3600)"
    )
    command = [sys.executable, "-c", script, workload.log_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as parent:
        try:
            wait_until(lambda: "hang" in workload.read_log())
            (child,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    wait_until(lambda: is_dead(child), 20)
