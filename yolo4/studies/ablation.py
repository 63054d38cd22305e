"""Runs an ablation study: trains the runs that its directory lacks, and writes the reports."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from yolo4.config.loading import select_pretrained_values
from yolo4.config.schema import Config
from yolo4.data.dataset import DetectionDataset
from yolo4.errors import UserError
from yolo4.file_io import StrPath, resolve_output_directory
from yolo4.log import log_info, log_warning
from yolo4.studies.analysis import AblationResult, VariantRun, analyze_study
from yolo4.studies.designs import Variant
from yolo4.studies.jobs import Job
from yolo4.studies.report import write_reports
from yolo4.studies.result_store import (
    RUNS_SUBDIRECTORY,
    RunKeyHasher,
    lock_study_directory,
    open_study_dataset,
    read_study_metadata,
    resolve_study_directory,
    warn_if_no_run_is_reused,
)
from yolo4.studies.study import AblationStudy

# Runs with the same model, input size and values of these `train` keys share one time estimate.
_DURATION_KEYS = {"epochs", "minutes", "batch", "accumulate", "precision", "freeze"}
# The run directory and the evaluation key of each variant and seed.
_ResultLocations = dict[tuple[Variant, int], tuple[Path, str]]


def run_study(
    study: AblationStudy, out: StrPath | None, dry_run: bool, parallel: int | None, ray: str | None
) -> AblationResult:
    """Train the missing runs of `study`, estimate each factor's effect, and write the reports.

    Args:
        study: The study, from `read_study`.
        out: The study directory. By default, it is named after the study and the data.
        dry_run: Only list the runs, with estimates of their training time.
        parallel: The number of concurrent runs. By default, as many as the hardware allows.
        ray: The address of a Ray cluster, or None to run on this machine.

    Raises:
        UserError: A variant or the directory is invalid, or no run produced a score.
    """
    reference = study.design.reference
    directory = resolve_study_directory(out, study.name, study.build_config(reference).data)
    metadata = read_study_metadata(directory, "ablate")
    study = study.with_release(metadata.release)
    configs = {variant: study.build_config(variant) for variant in study.design.variants}
    _warn_about_no_op_factors(study, configs)
    _check_models_are_comparable(study, configs)

    with open_study_dataset(configs[reference].data) as (dataset, data_hash):
        resolve_output_directory(
            directory, output_names=(), protected_directories=dataset.directories
        )
        hasher = RunKeyHasher(data_hash, metadata.release)
        jobs, locations = _create_jobs(study, configs, directory, hasher)
        warn_if_no_run_is_reused(directory, [job.run_directory for job in jobs], metadata.release)
        if dry_run:
            _log_time_estimates(jobs, dataset, parallel)
            return AblationResult(directory, [], [], None)
        with lock_study_directory(directory, metadata):
            _run_pending_jobs(jobs, directory, dataset, parallel, ray)
            runs = [
                VariantRun.read(variant, seed, run_directory, evaluation_key)
                for (variant, seed), (run_directory, evaluation_key) in locations.items()
            ]
            ablation = analyze_study(study, runs, directory)
            write_reports(study, ablation, configs[reference], len(dataset.get_split("val")))
    if not any(run.score for run in runs):
        raise UserError(f"No run of the study has a score. First error: {runs[0].result.message}")
    return ablation


def estimate_remaining_seconds(
    elapsed_seconds: float, finished_count: int, job_count: int, worker_count: int
) -> float:
    """Extrapolate in rounds of `worker_count` jobs, since concurrent jobs finish about together."""
    round_count = math.ceil(job_count / worker_count)
    finished_round_count = math.ceil(finished_count / worker_count)
    return elapsed_seconds * (round_count / finished_round_count - 1)


def _create_jobs(
    study: AblationStudy, configs: Mapping[Variant, Config], directory: Path, hasher: RunKeyHasher
) -> tuple[list[Job], _ResultLocations]:
    """Create one job per distinct training run. Post-processing variants share a job."""
    jobs: dict[Path, Job] = {}
    locations: _ResultLocations = {}
    for seed in study.seeds:  # the outer loop, so that an interrupted study has complete pairs
        for variant, variant_config in configs.items():
            config = variant_config.model_copy(update={"seed": seed})
            run_directory = directory / RUNS_SUBDIRECTORY / hasher.compute_run_key(config)
            if run_directory not in jobs:
                title = f"{study.describe_variant(variant)}, seed {seed}"
                jobs[run_directory] = Job(
                    run_directory, title, {}, hasher.data_hash, study.thread_count
                )
            evaluation_key = hasher.compute_evaluation_key(config)
            jobs[run_directory].evaluation_configs[evaluation_key] = config
            locations[variant, seed] = (run_directory, evaluation_key)
    return list(jobs.values()), locations


def _run_pending_jobs(
    jobs: list[Job],
    directory: Path,
    dataset: DetectionDataset,
    parallel: int | None,
    ray: str | None,
) -> None:
    pending = [job for job in jobs if not job.is_finished()]
    if not pending:
        return
    from yolo4.studies.executors import open_executor, run_jobs

    start_time = time.monotonic()
    configs = [job.config for job in pending]
    with open_executor(configs, dataset, pending[0].thread_count, parallel, ray) as executor:
        summary = f"{len(pending)} runs"
        if len(pending) < len(jobs):
            summary += f" ({len(jobs) - len(pending)} more are already finished)"
        log_info(f"{summary}, {executor.worker_count} at a time. Writing to {directory}")
        for finished_count, job in enumerate(run_jobs(executor, pending), 1):
            remaining_seconds = estimate_remaining_seconds(
                time.monotonic() - start_time, finished_count, len(pending), executor.worker_count
            )
            log_info(
                f"{finished_count}/{len(pending)}  {_format_duration(remaining_seconds)} left  "
                f"{job.title}: {job.describe_outcome()}"
            )


def _log_time_estimates(jobs: list[Job], dataset: DetectionDataset, parallel: int | None) -> None:
    from yolo4.studies.executors import assign_local_devices
    from yolo4.studies.profiling import estimate_training_seconds, validate_configs

    configs = [job.config for job in jobs]
    validate_configs(configs, dataset)
    devices = assign_local_devices(configs, dataset, jobs[0].thread_count, parallel)
    estimates: dict[str, float] = {}
    durations = []
    for job in jobs:
        if job.read_reusable_result():
            log_info(f"{'done' if job.is_finished() else 'scoring':>8}  {job.title}")
            continue
        config = job.config
        key = str((config.model, config.data.size, config.train.model_dump(include=_DURATION_KEYS)))
        if key not in estimates:
            estimates[key] = estimate_training_seconds(
                config, dataset, devices[0], job.thread_count
            )
        durations.append(estimates[key])
        log_info(f"{_format_duration(estimates[key]):>8}  {job.title}")
    total_seconds = max([sum(durations) / len(devices), *durations])
    log_info(
        f"{len(durations)} runs to train, {len(devices)} at a time on this machine: "
        f"about {_format_duration(total_seconds)}."
    )


def _warn_about_no_op_factors(study: AblationStudy, configs: Mapping[Variant, Config]) -> None:
    for contrast in study.design.contrasts:
        off_configs = [configs[variant] for variant in contrast.off]
        if all(configs[variant] in off_configs for variant in contrast.on):
            log_warning(
                f"the factor {contrast.name} changes nothing, because the base config has the "
                "same values. Specify `on` and `off` for it."
            )


def _check_models_are_comparable(study: AblationStudy, configs: Mapping[Variant, Config]) -> None:
    """Reject model differences that come from `train.weights`, which would confound its effect."""
    varied_keys = {key for factor in study.factors.values() for key in factor.on}
    model_values = [select_pretrained_values(config) for config in configs.values()]
    for key in sorted(model_values[0].keys() - varied_keys - {"model.head.anchors"}):
        distinct_values = sorted({str(values[key])[:40] for values in model_values})
        if len(distinct_values) > 1:
            raise UserError(
                f"{key} differs between variants ({', '.join(distinct_values)}) because only some "
                "set train.weights. Set `base` to the config of the model in train.weights."
            )


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
