"""The CUDA suite. Each step has its own process and timeout, so a failure affects no other."""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import cuda_checks as checks
from benchmarks import cuda_speed as speed
from benchmarks.cuda_checks import CudaSuiteContext
from benchmarks.harness import BenchmarkContext
from yolo4.data.synthetic import generate_shapes
from yolo4.system import kill_process_tree
from yolo4.training.train_step import AccelerationOptions

Step = Callable[[CudaSuiteContext], None]


def list_steps(data: list[Path]) -> dict[str, tuple[Step, float]]:
    """Return each step and its timeout in seconds by its name, in order."""
    accelerated = AccelerationOptions(cuda_graphs=True, kernels=True, cudnn_benchmark=True)
    doctor = partial(checks.check_doctor, overrides=("train.compile=off",))
    steps: dict[str, tuple[Step, float]] = {
        "agreement": (checks.check_cpu_agreement, 30),
        "doctor-small": (partial(doctor, recipe="small"), 60),
        "doctor-yolov4": (partial(doctor, recipe="yolov4"), 90),
        "demo": (checks.check_mixed_precision, 45),
        "no-sync": (checks.check_no_host_synchronization, 20),
        "resume": (checks.check_resume, 40),
        "train-yolov4-plain": (partial(speed.measure_plain_training, name="yolov4"), 45),
    }
    for name in speed.CASES:
        steps[f"train-{name}"] = (
            partial(speed.measure_training, name=name, options=accelerated),
            60,
        )
        steps[f"train-{name}-peer"] = (partial(speed.measure_peer_training, name=name), 60)
    steps["predict"] = (speed.measure_prediction, 30)
    for path in data:
        steps[f"accuracy-{path.name}"] = (partial(speed.measure_time_to_accuracy, data=path), 150)
    for name in ("small", "yolov4"):
        step = partial(
            speed.measure_training, name=name, options=accelerated._replace(compile=True)
        )
        steps[f"train-{name}-compiled"] = (step, 240)
    return steps


def run_suite(
    benchmark: BenchmarkContext,
    data: list[Path],
    smoke_test: bool,
    step_names: list[str],
    time_limit_seconds: float,
) -> int:
    """Run `step_names`, or else all steps. Return the number that failed or timed out."""
    steps = list_steps(data)
    deadline = time.monotonic() + time_limit_seconds
    if unknown_names := set(step_names) - set(steps):
        raise SystemExit(f"No step {', '.join(unknown_names)}. There are: {', '.join(steps)}.")
    if not (smoke_test or torch.cuda.is_available()):
        raise SystemExit("PyTorch finds no CUDA GPU. Use --rehearse to try the suite on the CPU.")
    if data and not smoke_test:
        suite_data = data[0]
    else:
        suite_data = generate_shapes(benchmark.make_directory(), 16 if smoke_test else 500)
    suite = CudaSuiteContext(benchmark, suite_data, smoke_test)
    hardware = "CPU smoke test" if smoke_test else torch.cuda.get_device_name()
    benchmark.log_result("suite", hardware=hardware, torch=torch.__version__)

    failure_count = 0
    for name in step_names or steps:
        step, step_timeout = steps[name]
        start_time = time.monotonic()
        timeout = deadline - start_time
        if not smoke_test:
            timeout = min(timeout, step_timeout)
        status = _run_in_subprocess(step, suite, timeout) if timeout > 0 else "timeout"
        if status != "ok":
            failure_count += 1
        benchmark.log_result(
            "step", name=name, status=status, seconds=time.monotonic() - start_time
        )
    return failure_count


def _run_in_subprocess(step: Step, suite: CudaSuiteContext, timeout_seconds: float) -> str:
    """Return "ok", "failed" or "timeout"."""
    process = multiprocessing.get_context("spawn").Process(target=_run_step, args=(step, suite))
    process.start()
    process.join(timeout_seconds)
    if process.is_alive():
        kill_process_tree(process.pid or 0)
        return "timeout"
    return "failed" if process.exitcode else "ok"


def _run_step(step: Step, suite: CudaSuiteContext) -> None:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as a user's would
    try:
        step(suite)
    except Exception:
        suite.benchmark.log_result("error", traceback=traceback.format_exc()[-3000:])
        raise SystemExit(1) from None
