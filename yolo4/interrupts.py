"""Defers SIGINT and SIGTERM until a command has saved its work."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from yolo4.system import handle_signals

# A scheduler signals every process of a job, and torchrun forwards its own copy immediately.
DUPLICATE_SIGNAL_SECONDS = 1.0


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether a signal has arrived. A later Ctrl-C is not deferred."""
    arrival_times: list[float] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        arrival_times.append(time.monotonic())
        is_repeated = arrival_times[-1] > arrival_times[0] + DUPLICATE_SIGNAL_SECONDS
        if signal_number == signal.SIGINT and is_repeated:
            raise KeyboardInterrupt

    with handle_signals(handle_signal, "SIGINT", "SIGTERM"):
        yield lambda: bool(arrival_times)
