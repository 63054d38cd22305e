"""Runs one job inside a worker process."""

import gc
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import torch

from yolo4.allocator import set_malloc_thresholds
from yolo4.config.components import check_code_is_trusted
from yolo4.config.loading import load_config, override_config
from yolo4.config.schema import Config, DataConfig
from yolo4.data.dataset import DetectionDataset
from yolo4.device import choose_device
from yolo4.errors import DivergenceError, UserError
from yolo4.evaluation.coco import STATISTICS, Metrics
from yolo4.evaluation.evaluator import evaluate_model
from yolo4.file_io import lock_directory, write_atomically
from yolo4.log import suppress_output
from yolo4.serialization.checkpoint import (
    CHECKPOINT_FILE,
    PREVIOUS_CHECKPOINT_FILE,
    load_checkpoint,
)
from yolo4.serialization.safetensors_io import BEST_WEIGHTS_FILE, LAST_WEIGHTS_FILE, load_weights
from yolo4.studies.jobs import Job
from yolo4.studies.profiling import count_gflops, measure_latency
from yolo4.studies.result_store import (
    RESULT_FILE,
    EvaluationScore,
    RunResult,
    open_study_dataset,
    write_result,
)
from yolo4.training.launch import (
    CONFIG_FILE,
    CURVES_FILE,
    build_resumed_trainer,
    run_trainer,
    save_config,
)
from yolo4.version import VERSION

# The files that are sent to and from a remote worker. The result is written last, because it
# marks the run as complete.
ARTIFACT_FILES = (CONFIG_FILE, "metrics.jsonl", CURVES_FILE, LAST_WEIGHTS_FILE, RESULT_FILE)
# Deleted after a run: checkpoints would fill the disk, and only final weights are compared.
_INTERMEDIATE_FILES = (CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE, BEST_WEIGHTS_FILE)
_DATASET_KEYS = {"path", "generate", "val_fraction", "split_seed", "split_by"}
_process_resources = ExitStack()  # keeps generated data on disk until the process exits


class TrialPruned(Exception):
    """Stops a tuning trial whose intermediate AP is below its pruning threshold."""


def run_job(job: Job, device: str) -> None:
    """Train and evaluate `job` on `device`. Errors are recorded in its result, and not raised."""
    set_malloc_thresholds()
    torch.set_num_threads(job.thread_count)
    if device != "cpu":
        torch.cuda.set_device(choose_device(device))
    result = job.read_reusable_result()
    with suppress_output(), lock_directory(job.run_directory):
        try:
            dataset = _get_job_dataset(job)
            final_metrics = {}
            if result is None:
                result = RunResult("trained")
                final_metrics = _train_model(job, device, dataset, result)
            for key, config in job.evaluation_configs.items():
                if key not in result.scores:
                    result.scores[key] = _evaluate_final_weights(
                        job, config, device, dataset, final_metrics.get(key)
                    )
        except (DivergenceError, TrialPruned) as error:
            assert result is not None
            result.status = "pruned" if isinstance(error, TrialPruned) else "diverged"
            result.message = str(error)
        except Exception as error:  # one failed variant must not stop the study
            if result is None or not result.seconds:  # training did not finish
                result = RunResult("failed")
            cause = str(error) if isinstance(error, UserError) else traceback.format_exc(-2)
            result.message = cause.strip()
        write_result(job.run_directory, result)
        if result.status != "failed":
            for name in _INTERMEDIATE_FILES:
                (job.run_directory / name).unlink(missing_ok=True)
    gc.collect()  # reference cycles hold GPU memory


def run_remote_job(job: Job, device: str, artifacts: dict[str, bytes]) -> dict[str, bytes]:
    """Run `job` without access to the study directory, and return its updated `artifacts`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory)
        write_artifacts(artifacts, run_directory)
        run_job(job._replace(run_directory=run_directory), device)
        return read_artifacts(run_directory)


def read_artifacts(run_directory: Path) -> dict[str, bytes]:
    """Return the content of each of ARTIFACT_FILES that exists, by file name."""
    paths = [run_directory / name for name in ARTIFACT_FILES]
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def write_artifacts(artifacts: dict[str, bytes], run_directory: Path) -> None:
    """Write the output of `read_artifacts`, in the order of ARTIFACT_FILES."""
    run_directory.mkdir(parents=True, exist_ok=True)
    for name in ARTIFACT_FILES:
        if name in artifacts:
            write_atomically(run_directory / name, artifacts[name])


def _get_job_dataset(job: Job) -> DetectionDataset:
    if job.version != VERSION:
        raise UserError(f"This worker has yolo4 {VERSION}; expected {job.version}.")
    data_config = DataConfig(**job.config.data.model_dump(include=_DATASET_KEYS))
    return _load_dataset(data_config, job.data_hash)


@lru_cache(maxsize=1)
def _load_dataset(config: DataConfig, expected_hash: str) -> DetectionDataset:
    dataset, actual_hash = _process_resources.enter_context(open_study_dataset(config))
    if actual_hash != expected_hash:
        raise UserError(f"{dataset.source} on this worker differs from the study's data.")
    return dataset


def _train_model(
    job: Job, device: str, dataset: DetectionDataset, result: RunResult
) -> dict[str, Metrics]:
    """Train or resume the run, and fill in `result`.

    Returns:
        The last validation's metrics by evaluation key, if they can replace that evaluation.
    """
    start_time = time.monotonic()
    config = job.config
    state = load_checkpoint(job.run_directory)
    if state:
        # The stored config has resolved `auto` values, such as the anchors and the frozen layers.
        # Keys that it lacks are newer than the run, and keep the study's values.
        stored_config = load_config(job.run_directory / CONFIG_FILE)
        stored_values = stored_config.model_dump(include={"model", "train"}, exclude_unset=True)
        config = override_config(config, stored_values)
        check_code_is_trusted(config, job.run_directory, trust_code=job.config)
    config = config.model_copy(update={"device": device})
    # ConfigResolver has checked the code that train.weights names.
    trainer = build_resumed_trainer(
        config, dataset, state, job.run_directory, start_time, trust_code=True
    )
    thresholds = {
        progress: threshold
        for progress, threshold in job.pruning_thresholds.items()
        if progress > trainer.schedule.progress
    }

    def check_pruning_thresholds() -> None:
        while thresholds and trainer.schedule.progress >= (progress := min(thresholds)):
            threshold = thresholds.pop(progress)
            ap = trainer.validator.run()["AP"]
            result.milestones[progress] = ap
            if ap < threshold:
                raise TrialPruned(
                    f"AP {ap:.3f} after {progress:.0%} of the run; the median is {threshold:.3f}."
                )

    save_config(trainer)
    run_trainer(trainer, check_pruning_thresholds, resume_advice="rerun the same command")
    model = trainer.ema_model.network
    result.seconds = trainer.history[-1]["seconds"]
    result.hardware = _describe_hardware(choose_device(device), job.thread_count)
    result.parameters = sum(parameter.numel() for parameter in model.parameters())
    result.gflops = count_gflops(model, config.data.input_size)
    result.curve = [(record["epoch"], record["AP"]) for record in trainer.history if "AP" in record]
    if state or trainer.metrics["images"] != len(dataset.get_split("val")):
        return {}
    return {next(iter(job.evaluation_configs)): trainer.metrics}


def _evaluate_final_weights(
    job: Job, config: Config, device: str, dataset: DetectionDataset, metrics: Metrics | None
) -> EvaluationScore:
    """Evaluate with the post-processing of `config`. With `metrics`, only latency is measured."""
    model = load_weights(job.run_directory / LAST_WEIGHTS_FILE, trust_code=job.config)
    changes = {"device": device, "nms": config.nms, "inference": config.inference}
    model = model._replace(config=model.config.model_copy(update=changes))
    val_split = dataset.get_split("val")
    metrics = metrics or evaluate_model(model, dataset, val_split).metrics
    statistics = {key: metrics[key] for key in STATISTICS}
    return EvaluationScore(statistics, measure_latency(model, val_split))


def _describe_hardware(device: torch.device, thread_count: int) -> str:
    if device.index is not None:
        return torch.cuda.get_device_name(device)
    # Reports compare this text with stored results, so its wording must not change.
    return f"{thread_count} thread(s) of a CPU with {torch.backends.cpu.get_cpu_capability()}"
