"""The parent's side of the probe subprocess, whose crash or hang becomes a ProbeResult."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec
import torch

from yolo4.probe.measurement import Candidate, ProbeResult, Workload
from yolo4.system import kill_process_tree

REPLY_PREFIX = b"yolo4 probe result: "  # Python start-up hooks may print to the same pipe


class ProbeProcess:
    """One subprocess serves consecutive candidates. It is replaced after any failure."""

    def __init__(self, workload: Workload):
        self._workload = workload
        self._process: subprocess.Popen[bytes] | None = None

    def measure(self, candidate: Candidate, timeout_seconds: float) -> ProbeResult:
        """Verify and time `candidate` in the subprocess, which is started if necessary."""
        request = pickle.dumps(candidate)
        if self._process is None:
            request = pickle.dumps(self._workload) + request
            try:
                self._process = _start_worker()
            except OSError as error:
                return ProbeResult("error", f"the subprocess did not start: {error.strerror}")
        replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        arguments = (self._process, request, replies)
        threading.Thread(target=_exchange_messages, args=arguments, daemon=True).start()
        try:
            if reply := replies.get(timeout=timeout_seconds):
                result = msgspec.json.decode(reply, type=ProbeResult)
            else:
                result = ProbeResult("crash", f"it crashed with exit code {self._process.wait()}")
        except queue.Empty:
            result = ProbeResult("timeout", f"it did not finish within {timeout_seconds:.0f} s")
        if result.status != "ok":  # the CUDA context may be corrupt
            self.close()
        return result

    def close(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process:
                kill_process_tree(self._process.pid)
            self._process = None


def _start_worker() -> subprocess.Popen[bytes]:
    """Start a new interpreter: spawn would rerun the user's script, and fork cannot use CUDA."""
    environment = {
        "PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path)),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "yolo4.probe.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
        start_new_session=True,  # Ctrl-C must not be recorded as a crash of the candidate
    )


def _exchange_messages(
    process: subprocess.Popen[bytes], request: bytes, replies: queue.SimpleQueue[bytes]
) -> None:
    """Put the reply to `request` into `replies`, or b"" if the process has exited."""
    assert process.stdin and process.stdout
    try:
        process.stdin.write(request)
        process.stdin.flush()
        messages = (line.partition(REPLY_PREFIX)[2] for line in iter(process.stdout.readline, b""))
        replies.put(next(filter(None, messages), b""))
    except (OSError, ValueError):
        replies.put(b"")
