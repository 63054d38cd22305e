"""Hyperparameter search: Optuna proposes trials, and an executor trains and scores them on val."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo4.config.loading import dump_config
from yolo4.errors import UserError, import_optional_dependency
from yolo4.file_io import StrPath, resolve_output_directory, write_atomically
from yolo4.log import log_info, log_warning
from yolo4.reports.tables import Table
from yolo4.studies.result_store import (
    BEST_CONFIG_FILE,
    RunKeyHasher,
    lock_study_directory,
    open_study_dataset,
    read_study_metadata,
    resolve_study_directory,
    warn_if_no_run_is_reused,
)
from yolo4.studies.search_space import SearchSpace

if TYPE_CHECKING:
    from yolo4.studies.optuna_study import TrialRecord

MAX_PRINTED_TRIALS = 5


@dataclass(frozen=True)
class TuningResult:
    """The result of `yolo4.tune`. As a path, it is the best config's file.

    Attributes:
        folder: The study directory.
        values: The best trial's config values by dotted key. Empty if the base config is best.
        ap: The best validation AP, as a fraction.
        base_ap: The base config's validation AP.
    """

    folder: Path
    values: dict[str, Any]
    ap: float
    base_ap: float

    def __fspath__(self) -> str:
        return str(self.folder / BEST_CONFIG_FILE)


def run_search(
    search: SearchSpace, out: StrPath | None, parallel: int | None, ray: str | None
) -> TuningResult:
    """Run the remaining trials of `search`, and write trials.csv and best.yaml.

    Args:
        search: The search space, from `read_search`.
        out: The study directory. By default, it is named after the search and the data.
        parallel: The number of concurrent trials. By default, as many as the hardware allows.
        ray: The address of a Ray cluster, or None to run on this machine.

    Raises:
        UserError: A range or the directory is invalid, or no trial produced a score.
    """
    directory = resolve_study_directory(out, f"tune-{search.name}", search.build_config({}).data)
    metadata = read_study_metadata(directory, "tune")
    search = search.with_release(metadata.release)
    base_config = search.build_config({})
    configs = [base_config, *search.iterate_boundary_configs()]
    import_optional_dependency("optuna", "tune")
    from yolo4.studies.optuna_study import TrialScheduler

    with open_study_dataset(base_config.data) as (dataset, data_hash):
        resolve_output_directory(
            directory, output_names=(), protected_directories=dataset.directories
        )
        with lock_study_directory(directory, metadata):
            scheduler = TrialScheduler(search, directory, RunKeyHasher(data_hash, metadata.release))
            warn_if_no_run_is_reused(
                directory, [scheduler.base_job.run_directory], metadata.release
            )
            if not scheduler.is_finished:
                from yolo4.studies.executors import open_executor, run_jobs

                spec = search.spec
                with open_executor(configs, dataset, spec.threads, parallel, ray) as executor:
                    log_info(
                        f"{spec.trials} trials, {executor.worker_count} at a time. "
                        f"Writing to {directory}"
                    )
                    while not scheduler.is_finished:
                        for job in run_jobs(executor, scheduler.generate_jobs()):
                            scheduler.record_result(job)
                            log_info(f"{job.title}: {job.describe_outcome()}")
            return _report_trials(search, scheduler.records, directory)


def _report_trials(
    search: SearchSpace, records: list["TrialRecord"], directory: Path
) -> TuningResult:
    """Write and print the results. The first of `records` is the base config's."""

    def get_values(record: "TrialRecord") -> list[Any]:
        return [record.values.get(key, "") for key in search.ranges]

    csv_rows = [
        [record.title, record.status, record.ap, *get_values(record), record.run_path]
        for record in records
    ]
    csv_table = Table(["trial", "status", "AP", *search.ranges, "run"], csv_rows)
    write_atomically(directory / "trials.csv", csv_table.to_csv())

    base = records[0]
    scored = [record for record in records if record.ap >= 0]
    if not scored:
        raise UserError(f"No trial has a score. Error of the base config: {base.message}")
    if failed := [record for record in records if record.status == "failed"]:
        log_warning(f"{len(failed)} trial(s) failed, and a rerun retries them: {failed[0].message}")

    ranked = sorted(scored, key=lambda record: -record.ap)
    best = ranked[0]
    summary = (
        f"The best of {len(records) - 1} trials is {best.title}, with validation AP {best.ap:.3f}. "
        "Selection bias inflates that AP: compare it with the base config in `yolo4 ablate`."
    )
    best_path = directory / BEST_CONFIG_FILE
    config_text = dump_config(search.build_config(best.values), changes_only=True)
    write_atomically(best_path, f"# {summary}\n{config_text}".encode())

    printed_rows = [
        [record.title, f"{record.ap:.3f}", *map(_format_value, get_values(record))]
        for rank, record in enumerate(ranked)
        if rank < MAX_PRINTED_TRIALS or record is base
    ]
    log_info(f"\n{Table(['trial', 'AP', *search.ranges], printed_rows).to_text()}\n\n{summary}")
    log_info(f"Next: yolo4 train {shlex.quote(str(best_path))}")
    return TuningResult(directory, best.values, best.ap, base.ap)


def _format_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
