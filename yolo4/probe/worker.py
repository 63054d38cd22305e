"""The probe subprocess. It reads a pickled workload and then candidates from standard input, and
writes one line of JSON for each candidate."""

import gc
import os
import pickle
import queue
import sys
import threading
from typing import Any

import msgspec
import torch

from yolo4.allocator import set_malloc_thresholds
from yolo4.probe.measurement import EAGER_CANDIDATE, ProbeResult, measure_candidate
from yolo4.probe.process import REPLY_PREFIX


def serve_requests() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0) as result_pipe:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # compilers print to standard output
        workload = pickle.load(sys.stdin.buffer)
        reference = None
        candidates: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_read_candidates, args=[candidates], daemon=True).start()
        while True:
            candidate = candidates.get()
            try:
                if reference is None:
                    if workload.device.type == "cuda":
                        torch.cuda.set_device(workload.device)
                    result, reference = measure_candidate(workload, EAGER_CANDIDATE, None)
                if candidate != EAGER_CANDIDATE:
                    gc.collect()  # reference cycles hold the previous candidate's GPU memory
                    result, _ = measure_candidate(workload, candidate, reference)
            except Exception as error:
                cause = " ".join(str(error).split())[:300]
                result = ProbeResult("error", f"it raised {type(error).__name__}: {cause}")
            result_pipe.write(REPLY_PREFIX + msgspec.json.encode(result) + b"\n")


def _read_candidates(candidates: queue.SimpleQueue[Any]) -> None:
    """End the process when its parent has exited, even while a candidate hangs."""
    try:
        while True:
            candidates.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


if __name__ == "__main__":
    set_malloc_thresholds()
    serve_requests()
