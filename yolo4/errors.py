"""Errors that the user can fix, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any

MAX_SUMMARY_LENGTH = 300  # characters


class UserError(Exception):
    """Invalid input. The message names the file, location and cause, and needs no traceback."""


class DivergenceError(UserError):
    """The loss or the gradient stays non-finite. A rerun with the same config would fail too."""


class FrameError(UserError):
    """A frame or a page cannot be decoded, but the rest of its file may be valid."""


def suggest_closest_name(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `known_names`, or "" if none is close."""
    matches = get_close_matches(name, list(known_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return another library's error message as one short line, without a final period."""
    return " ".join(str(error).split())[:MAX_SUMMARY_LENGTH].rstrip(".")


def import_optional_dependency(module_name: str, extra: str) -> Any:
    """Import a module that the package's `extra` installs.

    Raises:
        UserError: If it is not installed. The message gives the install command.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f'This needs {error.name}. In yolo4\'s source directory, run: pip install ".[{extra}]"'
        ) from None
