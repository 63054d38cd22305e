import io
import logging

import pytest

from yolo4.exporters.library_logging import LIBRARY_LOGGER_NAMES, suppress_library_warnings
from yolo4.log import log_warning


def get_logging_state():
    loggers = [logging.getLogger(name) for name in ("", "yolo4", *LIBRARY_LOGGER_NAMES)]
    settings = [
        (logger.level, logger.propagate, list(logger.handlers), list(logger.filters))
        for logger in loggers
    ]
    return logging.root.manager.disable, settings


def log_from_quantizer(message):
    """Log a warning as onnxruntime's quantizer does, by a function of the logging module."""
    code = compile("logging.warning(message)", "site-packages/onnxruntime/quantize.py", "exec")
    exec(code, {"logging": logging, "message": message})


@pytest.mark.parametrize("has_root_handler", [False, True])
def test_only_library_warnings_are_suppressed(has_root_handler, monkeypatch, capsys):
    stream = io.StringIO()
    handlers = [logging.StreamHandler(stream)] if has_root_handler else []
    monkeypatch.setattr(logging.root, "handlers", handlers)
    expected_state = get_logging_state()
    with suppress_library_warnings():
        log_from_quantizer("quantizer advice")
        logging.getLogger("onnxscript.optimizer").warning("optimizer advice")
        log_warning("yolo4 message")
        logging.getLogger("host").warning("host message")
    assert get_logging_state() == expected_state
    expected_output = "yolo4 message\nhost message\n"
    if has_root_handler:
        assert stream.getvalue() == expected_output
    else:
        assert capsys.readouterr().err == f"note: {expected_output}"


def test_configuration_is_restored_after_an_error(request):
    logging.disable(logging.INFO)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    expected_state = get_logging_state()
    with pytest.raises(ZeroDivisionError), suppress_library_warnings():
        raise ZeroDivisionError
    assert get_logging_state() == expected_state
