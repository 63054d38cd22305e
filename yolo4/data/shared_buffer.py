"""A byte array that loader workers share under every multiprocessing start method."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np


class SharedBuffer:
    """Zeros in private memory, until `share` or pickling moves them into a memory-mapped file.

    On Linux that is a memfd. PyTorch's shared tensors are in /dev/shm, which is small in Docker.
    """

    def __init__(self, size: int):
        self.array: np.ndarray = np.zeros(size, np.uint8)
        self._path: Path | None = None

    @classmethod
    def map_read_only(cls, path: Path) -> Self:
        """Return a buffer that maps the existing file `path`."""
        buffer = cls(0)
        buffer.__setstate__({"path": path, "mode": "r"})
        return buffer

    def share(self, keep_content: bool = True) -> None:
        """Make writes visible to other processes. Pages are allocated when they are written."""
        if self._path is None:
            path = self._create_file()
            with path.open("r+b") as file:
                file.truncate(len(self.array))
                if keep_content:
                    self.array.tofile(file)
            self.__setstate__({"path": path, "mode": "r+"})

    def __getstate__(self) -> dict[str, Any]:
        self.share()
        return {"path": self._path, "mode": "r+" if self.array.flags.writeable else "r"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._path = state["path"]
        self.array = np.asarray(np.memmap(state["path"], np.uint8, state["mode"]))

    def _create_file(self) -> Path:
        """Return the path of an empty file that exists for as long as this object does."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("yolo4-images")
            weakref.finalize(self, os.close, descriptor)
            return Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        self._directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        path = Path(self._directory.name, "images")
        path.touch()
        return path
