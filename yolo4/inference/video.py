"""Reads and writes video files, one frame at a time."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from yolo4.errors import FrameError, UserError
from yolo4.log import log_warning

# These containers store their frame count. For the others, OpenCV estimates it from the duration.
INDEXED_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".avi")
VIDEO_SUFFIXES = (
    *INDEXED_SUFFIXES,
    *(".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".gif"),
    *(".ts", ".mts", ".m2ts", ".vob", ".mjpeg", ".h264", ".h265", ".hevc"),
)
# OpenCV returns the same result for a corrupt frame and for the end of the file. The file has
# ended after this many consecutive failures, past the declared frame count and before it.
MIN_READ_ATTEMPTS, MAX_READ_ATTEMPTS = 32, 10_000
MAX_TIME_BASE = 65_535  # MPEG-4 stores the numerator of the frame rate in 16 bits
DEFAULT_FRAME_RATE = 25.0  # for a file that stores no valid one
MAX_FRAME_RATE = 1000


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frame_rate(path: Path) -> float:
    """Return the frames per second of a video, or raise UserError if it is unreadable."""
    with _open_capture(path) as capture:
        frame_rate = capture.get(cv2.CAP_PROP_FPS)
    return frame_rate if 0 < frame_rate <= MAX_FRAME_RATE else DEFAULT_FRAME_RATE


def read_video(path: Path) -> Iterator[np.ndarray | FrameError]:
    """Yield each frame as [H, W, 3] uint8 RGB, or an error in the position of a corrupt one."""
    frame_count = 0  # up to the last decoded frame
    with _open_capture(path) as capture:
        declared_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        for index in itertools.count():
            _, frame = capture.read()
            max_attempts = MAX_READ_ATTEMPTS if index < declared_count else MIN_READ_ATTEMPTS
            if frame is not None:
                for corrupt_index in range(frame_count, index):
                    yield FrameError(f"{path}: frame {corrupt_index} cannot be decoded.")
                frame_count = index + 1
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, dst=frame)
            elif index - frame_count >= max_attempts:
                break
    if not frame_count:
        raise UserError(f"{path}: no frame of the video can be decoded.")
    is_indexed = path.suffix.lower() in INDEXED_SUFFIXES
    min_count = 0.95 * declared_count - 1
    if frame_count < (declared_count if is_indexed else min_count):
        message = f"{path}: the video ends after {frame_count} of its {declared_count} frames."
        # A clip that was trimmed without re-encoding keeps the packets of its hidden frames.
        if is_indexed and _count_packets(path) < min_count:
            yield FrameError(f"{message} The file is truncated.")
        else:
            log_warning(f"{message} It may be trimmed or corrupt.")


def _count_packets(path: Path) -> int:
    with _open_capture(path) as capture:
        capture.set(cv2.CAP_PROP_FORMAT, -1)  # demultiplex without decoding
        return sum(1 for _ in iter(capture.grab, False))


class VideoWriter:
    """Writes RGB frames to an .mp4 file, whose size is that of the first frame."""

    def __init__(self, path: Path, frame_rate: float):
        self._path = path
        self._writer = cv2.VideoWriter()
        self._size = (0, 0)
        decimal_count = min(3, math.floor(math.log10(MAX_TIME_BASE / frame_rate)))
        self._frame_rate = round(frame_rate, decimal_count)

    def write(self, pixels: np.ndarray) -> None:
        height, width = pixels.shape[:2]
        if not self._writer.isOpened():
            self._size = (width, height)
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            file_name = str(self._path.absolute())
            if not self._writer.open(file_name, codec, self._frame_rate, self._size):
                raise UserError(f"{self._path}: cannot write a video of {width}x{height} there.")
        if (width, height) != self._size:  # a transport stream may change its resolution
            pixels = cv2.resize(pixels, self._size)
        self._writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._writer.isOpened():
            self._writer.release()
            # OpenCV raises no write errors. The index is written last, so this detects them.
            if not cv2.VideoCapture(str(self._path.absolute())).isOpened():
                raise UserError(f"{self._path}: the video is incomplete. Is the disk full?")


@contextmanager
def _open_capture(path: Path) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # yolo4 reports the errors itself
    capture = cv2.VideoCapture(str(path.absolute()))
    try:
        if not capture.isOpened():
            raise UserError(f"{path}: not a readable video.")
        yield capture
    finally:
        capture.release()
