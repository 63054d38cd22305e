"""DataLoader worker processes: their signal handling, and the detection of their death."""

import os
import signal
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from yolo4.allocator import set_malloc_thresholds
from yolo4.system import handle_signals

T = TypeVar("T")
PREFETCH_FACTOR = 2  # batches per worker
EXIT_DELAY_SECONDS = 30  # after SIGTERM, for the trainer to write a checkpoint


class DataLoaderWorkerError(RuntimeError):
    """A loader process has died."""


def iterate_data_loader(
    dataset: Dataset[T], keys: Iterable[Any], worker_count: int, pin_memory: bool
) -> Generator[T, None, None]:
    """Yield `dataset[key]` for each of `keys`, in order.

    Raises:
        DataLoaderWorkerError: When an item is requested after a worker has died.
    """
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=worker_count,
        prefetch_factor=PREFETCH_FACTOR if worker_count else None,
        pin_memory=pin_memory,
        worker_init_fn=_init_worker,
        generator=torch.Generator(),  # so that the global random state is not advanced
    )
    if not worker_count:
        yield from loader
        return
    try:
        iterator: Any = iter(loader)
        # PyTorch's SIGCHLD handler would raise asynchronously in the caller, even while it reports
        # the same error. Without the handler, the loader detects the death within five seconds.
        with handle_signals(lambda *_: None, "SIGCHLD"):
            try:
                yield from iterator
            finally:
                iterator._shutdown_workers()
    except (RuntimeError, EOFError, ConnectionError) as error:
        if not _is_worker_death(error):
            raise
        raise DataLoaderWorkerError("A loader process has died, possibly out of memory.") from None


def _is_worker_death(error: Exception) -> bool:
    """Return whether `error` reports a dead worker, or a broken connection to one."""
    if isinstance(error, RuntimeError):
        return str(error).startswith(("DataLoader worker", "Pin memory thread"))
    return not str(error).startswith("Caught")  # the prefix of an error raised inside a worker


def _init_worker(_worker_index: int) -> None:
    """Apply the settings that a forked worker inherits, and a spawned one does not."""
    set_malloc_thresholds()
    cv2.setNumThreads(0)
    _init_worker_signals()


def _init_worker_signals() -> None:
    """Outlive the signals that go to a job's process group, while the trainer saves its state."""

    def schedule_exit(*_: object) -> None:
        timer = threading.Timer(EXIT_DELAY_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, schedule_exit)
