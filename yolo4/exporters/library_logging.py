"""Suppresses the warnings of the export libraries, which are meant for their direct callers."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from yolo4.log import logger as yolo4_logger

LIBRARY_LOGGER_NAMES = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir", "onnxruntime")


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Discard the libraries' records below ERROR, and restore the logging configuration on exit."""
    root_logger = logging.getLogger()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for name in LIBRARY_LOGGER_NAMES:
            library_logger = logging.getLogger(name)
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(logging.ERROR)
        # onnxruntime's quantizer calls logging.warning(), which logs to the root logger, and
        # installs a permanent handler there if it has none.
        root_logger.addFilter(_is_not_quantizer_warning)
        stack.callback(root_logger.removeFilter, _is_not_quantizer_warning)
        if not root_logger.handlers:
            placeholder = logging.StreamHandler()  # equivalent to logging.lastResort
            placeholder.setLevel(logging.WARNING)
            root_logger.addHandler(placeholder)
            stack.callback(root_logger.removeHandler, placeholder)
            # yolo4 prints its own records only if they do not reach a root handler.
            stack.callback(setattr, yolo4_logger, "propagate", yolo4_logger.propagate)
            yolo4_logger.propagate = False
        yield


def _is_not_quantizer_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or "onnxruntime" not in Path(record.pathname).parts
