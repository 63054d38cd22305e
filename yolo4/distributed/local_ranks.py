"""Starts ranks 1 and up on this machine, with PyTorch's elastic process launcher.

Rank 0 is the calling process, not a child of an elastic agent. Its output and exceptions therefore
reach a script or a notebook, and the other ranks exit when it is killed.
"""

import logging
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from yolo4.device import set_thread_count
from yolo4.errors import UserError
from yolo4.system import handle_signals

RENDEZVOUS_DIRECTORY_ENV = "YOLO4_RENDEZVOUS_DIRECTORY"
EXIT_TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.05


@contextmanager
def start_local_ranks(world_size: int) -> Iterator[str]:
    """Yield the rendezvous directory, once every rank has created a file named after it there."""
    from torch.distributed.elastic import multiprocessing as elastic

    logging.getLogger(elastic.api.__name__).setLevel(logging.CRITICAL)  # rank 0 reports failures
    thread_count = max(1, torch.get_num_threads() // world_size)
    ranks = range(1, world_size)
    with tempfile.TemporaryDirectory() as directory, set_thread_count(thread_count):
        common_environment = {
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "OMP_NUM_THREADS": str(thread_count),
            RENDEZVOUS_DIRECTORY_ENV: directory,
        }
        environments = {
            index: common_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            for index, rank in enumerate(ranks)
        }
        arguments = dict.fromkeys(environments, ("-m", "yolo4", "train", "--resume", directory))
        # The launcher replaces these handlers. They are restored when the block ends.
        with handle_signals(signal.default_int_handler, "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"):
            processes = elastic.start_processes(
                "yolo4",
                sys.executable,
                arguments,
                environments,
                elastic.DefaultLogsSpecs(directory),
            )
        try:
            # A wait inside init_process_group would ignore both Ctrl-C and a dead rank.
            while not all(Path(directory, str(rank)).exists() for rank in ranks):
                if result := processes.wait(POLL_SECONDS, POLL_SECONDS):
                    rank = ranks[next(iter(result.failures), 0)]
                    raise UserError(
                        f"Rank {rank} (world size {world_size}) exited during start-up."
                    )
            yield directory
            processes.wait(EXIT_TIMEOUT_SECONDS, POLL_SECONDS)
        finally:
            processes.close(getattr(signal, "SIGKILL", None))
