import itertools
import os
import signal
import threading
import time
from functools import partial

import psutil
import pytest
import torch

from tests.helpers import is_dead, wait_until
from yolo4.data.workers import DataLoaderWorkerError, iterate_data_loader


class PidDataset(torch.utils.data.Dataset):
    """Each item is the worker's PID as a tensor, which is transferred over a connection."""

    def __getitem__(self, key):
        if key == "bad":
            raise ConnectionError("raised by the dataset")
        return torch.tensor(os.getpid())


def start_loader(worker_count):
    """Return the item iterator and its workers, once those have prefetched and are idle."""
    items = iterate_data_loader(PidDataset(), itertools.count(), worker_count, pin_memory=False)
    processes = [psutil.Process(int(next(items))) for _ in range(worker_count)]
    time.sleep(0.3)
    return items, processes


def assert_raises_worker_error(items):
    with pytest.raises(DataLoaderWorkerError, match="has died"):
        list(itertools.islice(items, 100))


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.slow
def test_worker_death_raises_when_an_item_is_requested(worker_count):
    items, processes = start_loader(worker_count)
    processes[0].kill()
    wait_until(lambda: is_dead(processes[0]))
    assert_raises_worker_error(items)
    assert all(map(is_dead, processes))


def test_worker_death_during_a_tensor_transfer_raises():
    items, (worker,) = start_loader(1)
    worker.suspend()
    threading.Timer(0.2, worker.kill).start()
    assert_raises_worker_error(items)


@pytest.mark.slow
def test_worker_death_at_startup_raises(monkeypatch):
    monkeypatch.setattr(PidDataset, "__reduce__", lambda _: (os._exit, (1,)))
    loader = partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr("yolo4.data.workers.DataLoader", loader)
    assert_raises_worker_error(
        iterate_data_loader(PidDataset(), itertools.count(), 1, pin_memory=False)
    )


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_worker_death_after_the_last_item_is_ignored():
    items, processes = start_loader(2)
    processes[1].kill()
    wait_until(lambda: is_dead(processes[1]))
    items.close()
    assert is_dead(processes[0])


@pytest.mark.parametrize("worker_count", [0, 1])
def test_dataset_exception_is_not_reported_as_a_worker_death(worker_count):
    with pytest.raises(ConnectionError, match="by the dataset"):
        list(iterate_data_loader(PidDataset(), [0, "bad", 1], worker_count, pin_memory=False))


def test_previous_sigchld_handler_is_restored():
    # PyTorch installs its own handler on first use.
    list(iterate_data_loader(PidDataset(), [0], 1, pin_memory=False))
    previous_handler = signal.getsignal(signal.SIGCHLD)
    assert len(list(iterate_data_loader(PidDataset(), range(5), 2, pin_memory=False))) == 5
    assert signal.getsignal(signal.SIGCHLD) is previous_handler
