"""Stores a model's `trained_images` in a comment of its .cfg file, which Darknet ignores."""

import base64
import binascii
import re
from pathlib import Path

from yolo4.errors import UserError
from yolo4.file_io import read_text

COMMENT_PREFIX = "# yolo4 trained_images="
# The [net] section of our exports. Darknet's own files have other keys too.
EXPORTED_NET_SECTION = re.compile(
    r"\[net\]\nbatch=1\nsubdivisions=1\nwidth=\d+\nheight=\d+\nchannels=3\nletter_box=\d\n\n"
)


def format_trained_images(trained_images: bytes | None) -> str:
    """Return the text to append to a .cfg file."""
    if trained_images is None:
        return ""
    return f"\n{COMMENT_PREFIX}{base64.b64encode(trained_images).decode()}\n"


def read_trained_images(cfg_path: Path) -> bytes | None:
    """Return the `ModelBundle.trained_images` of a .cfg file.

    It is None for an export without the comment, and empty for a file of another program.
    """
    text = read_text(cfg_path)
    _, prefix, remainder = text.partition(COMMENT_PREFIX)
    if not prefix:
        return None if EXPORTED_NET_SECTION.match(text) else b""
    try:
        return base64.b64decode(remainder.partition("\n")[0])
    except (binascii.Error, ValueError):
        raise UserError(f"{cfg_path}: the trained_images comment is corrupt. Delete it.") from None
