"""Probe results in the user's cache directory. An inaccessible directory disables the cache."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import torch

from yolo4.file_io import write_atomically
from yolo4.probe.environment import describe_environment
from yolo4.probe.measurement import Candidate, ProbeResult, Workload
from yolo4.system import get_cache_directory

# Another job on the device can distort a timing, or cause a transient failure.
SUCCESS_EXPIRY_SECONDS = 30 * 24 * 3600
FAILURE_EXPIRY_SECONDS = 24 * 3600


class ProbeCache:
    """The results of one workload in this environment, in one file per candidate."""

    def __init__(self, workload: Workload):
        thread_count = torch.get_num_threads() if workload.device.type == "cpu" else None
        key = [describe_environment(workload.device), thread_count, workload.cache_key]
        digest = hashlib.sha256(msgspec.json.encode(key, order="sorted")).hexdigest()[:20]
        self._directory = get_cache_directory() / "probes" / digest

    def load(self, candidate: Candidate) -> ProbeResult | None:
        """Return the result of `candidate`, or None if it is missing, corrupt or expired."""
        path = self._get_path(candidate)
        with suppress(OSError, msgspec.DecodeError):
            result = msgspec.json.decode(path.read_bytes(), type=ProbeResult)
            expiry = SUCCESS_EXPIRY_SECONDS if result.status == "ok" else FAILURE_EXPIRY_SECONDS
            if time.time() < path.stat().st_mtime + expiry:
                return result
        return None

    def store(self, candidate: Candidate, result: ProbeResult) -> None:
        with suppress(OSError):
            write_atomically(self._get_path(candidate), msgspec.json.encode(result))

    @contextmanager
    def lock(self, timeout_seconds: float) -> Iterator[None]:
        """Let one of several ranks with equal devices measure, while the others wait."""
        import filelock

        with ExitStack() as stack:
            with suppress(OSError):  # which includes filelock.Timeout
                self._directory.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self._directory / "lock", timeout_seconds)
                stack.enter_context(lock)
            yield

    def _get_path(self, candidate: Candidate) -> Path:
        return self._directory / f"{'+'.join(candidate) or 'eager'}.json"
