"""Progress messages and warnings. They are records of the `yolo4` logger."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache


class ConsoleHandler(logging.Handler):
    """Prints progress to stdout and warnings to stderr, unless the root logger receives them."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.propagate and logging.getLogger().handlers:
            return
        # The streams are looked up for each record, since a progress bar replaces them.
        if record.levelno >= logging.WARNING:
            print(f"note: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


logger = logging.getLogger("yolo4")
logger.addHandler(ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log_info(message: str) -> None:
    logger.info(message, stacklevel=2)


def log_warning(message: str) -> None:
    """Report something that was decided or changed on the user's behalf."""
    logger.warning(message, stacklevel=2)


log_warning_once = cache(log_warning)  # for conditions that recur at every validation


@contextmanager
def suppress_output() -> Iterator[None]:
    """Discard log records and printed text within the block."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled
