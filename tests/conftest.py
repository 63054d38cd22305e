import gc
import logging
import os
import pickle
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import yolo4
from yolo4.data.synthetic import generate_shapes

os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest-xdist's workers use the cores
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the kernels then run in NumPy
yolo4.set_malloc_thresholds()
# Export tracing allocates millions of objects, and each full collection visits all of torch's.
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the tests that need `trained_run` in one worker, so that no other waits for it."""
    for item in items:
        if "trained_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("trained_run"))


@pytest.fixture(autouse=True)
def _reset_log_propagation(monkeypatch):
    """A command that an earlier test ran in this process has turned it off."""
    monkeypatch.setattr(logging.getLogger("yolo4"), "propagate", True)


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty user cache directory for one test."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory / "yolo4"


@pytest.fixture(scope="session")
def reference_data():
    """Public datasets and Darknet's files, kept beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the reference data in ../shared")
    return directory


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    return generate_shapes(tmp_path_factory.mktemp("shapes"), 20)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, worker_id):
    """The TrainingResult of `demo`, trained once by the first xdist worker that needs it."""
    session_directory = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        session_directory = session_directory.parent
    result_path = session_directory / "demo.pickle"
    with FileLock(result_path.with_suffix(".lock")):
        if not result_path.exists():
            run = yolo4.train("demo", out=tmp_path_factory.mktemp("demo"), overrides=["device=cpu"])
            result_path.write_bytes(pickle.dumps(run))
    return pickle.loads(result_path.read_bytes())
