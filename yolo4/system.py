"""The resources of this machine that the process may use: cores, memory and signals."""

import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

T = TypeVar("T")
R = TypeVar("R")
SHARED_MEMORY = Path("/dev/shm")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


class _CgroupLayout(NamedTuple):
    subdirectory: str
    limit_file: str
    usage_file: str
    page_cache_prefix: str  # of the active_file and inactive_file keys in memory.stat


_CGROUP_V1 = _CgroupLayout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = _CgroupLayout("", "memory.max", "memory.current", "")


def count_cores() -> int:
    """Return the number of logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], chunk_size: int = 1024
) -> Iterator[R]:
    """Map lazily and in order, `chunk_size` items at a time.

    The threads are idle between chunks, so that they do not compete with PyTorch's threads.
    """
    remaining = iter(items)
    core_count = count_cores()
    with ThreadPoolExecutor(core_count) as pool:
        while chunk := list(islice(remaining, chunk_size)):
            if len(chunk) > 1 and core_count > 1:
                yield from pool.map(function, chunk)
            else:
                yield from map(function, chunk)


@contextmanager
def handle_signals(handler: Callable[..., None], *names: str) -> Iterator[None]:
    """Install `handler` for those of `names` that the platform has. A no-op off the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [number for number in signal.Signals if number.name in names]
    previous_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def kill_process_tree(pid: int) -> None:
    """Kill the process `pid` and its descendants. Those that have exited are ignored."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def get_available_memory() -> int:
    """Return the bytes that the process can allocate, within every enclosing cgroup's limit."""
    return min([psutil.virtual_memory().available, *_iterate_cgroup_headroom()])


def _iterate_cgroup_headroom() -> Iterator[int]:
    """Yield the unused bytes of the process's cgroup and of each ancestor that has a limit."""
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _CGROUP_V1 if controllers else _CGROUP_V2
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            # A container may mount only its own subtree, and an unlimited cgroup reads "max".
            with suppress(OSError, ValueError):
                yield _read_headroom(CGROUP_ROOT / layout.subdirectory / ancestor, layout)


def _read_headroom(directory: Path, layout: _CgroupLayout) -> int:
    limit = int((directory / layout.limit_file).read_text())
    usage = int((directory / layout.usage_file).read_text())
    counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    keys = (f"{layout.page_cache_prefix}{state}_file" for state in ("active", "inactive"))
    reclaimable = sum(int(counters.get(key, 0)) for key in keys)
    return max(0, limit - usage + reclaimable)


def get_available_shared_memory() -> int:
    """Return the free bytes of /dev/shm, which Docker limits to 64 MB by default."""
    if SHARED_MEMORY.is_dir():
        return shutil.disk_usage(SHARED_MEMORY).free
    return get_available_memory()


def get_cache_directory() -> Path:
    """Return the user's cache directory for yolo4. It may not exist yet."""
    import platformdirs

    return platformdirs.user_cache_path("yolo4", appauthor=False)
