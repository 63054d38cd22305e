"""Executors, which run jobs in processes on this machine or on a Ray cluster."""

import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from typing import Protocol

import loky
import psutil
import torch

from yolo4.config.schema import Config
from yolo4.data.dataset import DetectionDataset
from yolo4.device import choose_device
from yolo4.errors import UserError, import_optional_dependency
from yolo4.studies.jobs import Job
from yolo4.studies.profiling import (
    estimate_memory_bytes,
    select_distinct_configs,
    validate_configs,
)
from yolo4.studies.result_store import RunResult, write_result
from yolo4.studies.worker import read_artifacts, run_job, run_remote_job, write_artifacts
from yolo4.system import count_cores, get_available_memory

MAX_ATTEMPTS = 3  # per job, when its worker process dies
PARENT_POLL_SECONDS = 0.5


class Executor(Protocol):
    """Runs up to `worker_count` jobs concurrently."""

    worker_count: int

    def submit(self, job: Job, worker_index: int) -> Future:
        """Start `job`. The future holds its artifacts, or None if they are already written."""

    def close(self) -> None:
        """Stop all workers."""


def run_jobs(executor: Executor, jobs: Iterable[Job]) -> Iterator[Job]:
    """Run `jobs`, and yield each one once its result is in its run directory.

    The next job is requested only after that yield, so it may depend on the finished ones.
    """
    pending_jobs = iter(jobs)
    idle_workers = list(range(executor.worker_count))
    running: dict[Future, tuple[Job, int, int]] = {}  # the job, its worker index and attempt number
    while True:
        while idle_workers and (job := next(pending_jobs, None)):
            worker_index = idle_workers.pop()
            running[executor.submit(job, worker_index)] = (job, worker_index, 1)
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job, worker_index, attempt = running.pop(future)
            error = future.exception()
            if isinstance(error, OSError | UserError):  # the result could not be written
                raise error
            if error is None:
                if artifacts := future.result():
                    write_artifacts(artifacts, job.run_directory)
            elif attempt < MAX_ATTEMPTS:
                running[executor.submit(job, worker_index)] = (job, worker_index, attempt + 1)
                continue
            elif not job.read_reusable_result():
                message = f"The worker died {MAX_ATTEMPTS} times, possibly out of memory: {error}"
                write_result(job.run_directory, RunResult("failed", message.splitlines()[0]))
            idle_workers.append(worker_index)
            yield job


def assign_local_devices(
    configs: list[Config], dataset: DetectionDataset, thread_count: int, parallel: int | None
) -> list[str]:
    """Return the device of each worker on this machine.

    Without `parallel`, there is one worker per GPU, or as many CPU workers as the cores and the
    available memory allow.
    """
    setting = configs[0].device
    if setting in ("auto", "cuda") and torch.cuda.is_available():
        setting = ",".join(map(str, range(torch.cuda.device_count())))
    devices = [str(choose_device(name)) for name in setting.split(",")]
    if parallel:
        worker_count = parallel
    elif setting in ("cpu", "auto"):
        worker_count = _count_cpu_workers(configs, dataset, thread_count)
    else:
        worker_count = len(devices)
    return [devices[index % len(devices)] for index in range(worker_count)]


@contextmanager
def open_executor(
    configs: list[Config],
    dataset: DetectionDataset,
    thread_count: int,
    parallel: int | None,
    ray: str | None,
) -> Iterator[Executor]:
    """Validate `configs`, and yield an executor for the cluster at `ray` or for this machine.

    Raises:
        UserError: A config is invalid, or the device or the cluster is unavailable.
    """
    validate_configs(configs, dataset)
    executor: Executor
    if ray:
        executor = RayExecutor(ray, configs[0].device, thread_count, parallel)
    else:
        devices = assign_local_devices(configs, dataset, thread_count, parallel)
        executor = LocalExecutor(devices, thread_count)
    with closing(executor):
        yield executor


class LocalExecutor:
    """Runs each worker in a separate process pool, so that a crash affects only one job."""

    def __init__(self, devices: list[str], thread_count: int):
        self.worker_count = len(devices)
        self._devices = devices
        self._thread_count = thread_count
        self._pools: dict[int, loky.ProcessPoolExecutor] = {}

    def submit(self, job: Job, worker_index: int) -> Future:
        try:
            return self._pools[worker_index].submit(run_job, job, self._devices[worker_index])
        except (KeyError, loky.BrokenProcessPool):  # the worker has not started, or has died
            self._pools[worker_index] = loky.ProcessPoolExecutor(
                max_workers=1,
                initializer=_init_worker,
                initargs=[os.getpid()],
                env={"OMP_NUM_THREADS": str(self._thread_count)},
            )
            return self.submit(job, worker_index)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)


class RayExecutor:
    """Runs jobs as Ray tasks, and receives their artifacts through Ray.

    Each node needs the same yolo4 version, and the data at the same path.
    """

    def __init__(self, address: str, device: str, thread_count: int, parallel: int | None):
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        self._ray = ray = import_optional_dependency("ray", "ray")
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            try:
                ray.init(
                    address, include_dashboard=False, log_to_driver=False, logging_level="ERROR"
                )
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise UserError(f"--ray {address}: cannot connect to a cluster: {error}") from None

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        uses_gpu = any("GPU" in node for node in nodes) if device == "auto" else device != "cpu"
        required = {"CPU": thread_count}
        if uses_gpu:
            required["GPU"] = 1
        capacity = sum(
            int(min(node.get(resource, 0) // amount for resource, amount in required.items()))
            for node in nodes
        )
        if not capacity:
            raise UserError(f"--ray {address}: no node has the resources for one run: {required}.")
        self.worker_count = parallel or capacity
        self._device = "cuda" if uses_gpu else "cpu"
        make_task = ray.remote(num_cpus=thread_count, num_gpus=int(uses_gpu), max_retries=0)
        self._task = make_task(run_remote_job)

    def submit(self, job: Job, worker_index: int) -> Future:
        return self._task.remote(job, self._device, read_artifacts(job.run_directory)).future()

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()


def _count_cpu_workers(configs: list[Config], dataset: DetectionDataset, thread_count: int) -> int:
    bytes_per_worker = max(
        estimate_memory_bytes(config, dataset) for config in select_distinct_configs(configs)
    )
    core_limit = count_cores() // thread_count
    memory_limit = int(get_available_memory() / bytes_per_worker)
    return max(1, min(core_limit, memory_limit))


def _init_worker(parent_pid: int) -> None:
    """Make this worker exit when its parent does, and leave SIGINT to the parent."""

    def exit_with_parent() -> None:
        while parent_pid in [process.pid for process in psutil.Process().parents()]:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
