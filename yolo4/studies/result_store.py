"""The study directory: its metadata, and one run directory per run key, so no run trains twice."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from yolo4.config.loading import flatten_mapping, is_path_value
from yolo4.config.schema import Config, DataConfig
from yolo4.data.dataset import DetectionDataset
from yolo4.data.fingerprints import hash_images, hash_labels, hash_model_files
from yolo4.data.load import open_training_dataset
from yolo4.errors import UserError
from yolo4.file_io import (
    StrPath,
    check_format_version,
    is_unused_directory,
    lock_directory,
    resolve_output_directory,
    write_atomically,
)
from yolo4.log import log_warning
from yolo4.serialization.migrations import (
    DEFAULT_STUDY_RELEASE,
    describe_reader_changes,
    dump_config_for_release,
    is_earlier_release,
)
from yolo4.version import VERSION

FORMAT_VERSION = 1
METADATA_FILE = "study.json"
RESULT_FILE = "result.json"
BEST_CONFIG_FILE = "best.yaml"
RUNS_SUBDIRECTORY = "runs"
_POSTPROCESSING_SECTIONS = ("nms", "inference")
# These do not affect a run's result. The hash of the data's content replaces `data.path`.
_UNHASHED_KEYS = (
    "device",
    "data.path",
    "data.cache",
    "data.cache_directory",
    "data.workers",
    "train.loggers",
)
T = TypeVar("T")


class StudyMetadata(msgspec.Struct):
    """The content of study.json."""

    kind: str  # the command: ablate or tune
    # The release that created the study. It determines the run keys and the config defaults.
    release: Annotated[str, msgspec.Meta(pattern=r"^\d+\.\d+\.\d+")] = DEFAULT_STUDY_RELEASE


class EvaluationScore(msgspec.Struct):
    """The evaluation of a run's final weights with one post-processing config."""

    metrics: dict[str, float]  # COCO statistics on the validation split
    latency_ms: float


class RunResult(msgspec.Struct):
    """The content of result.json. Only a `failed` run is retried: other outcomes would recur."""

    status: Literal["trained", "diverged", "pruned", "failed"]
    message: str = ""
    seconds: float = 0
    hardware: str = ""
    parameters: int = 0
    gflops: float = 0  # per image
    curve: list[tuple[float, float]] = []  # (epoch, AP)
    milestones: dict[float, float] = {}  # AP by training progress, from 0 to 1
    scores: dict[str, EvaluationScore] = {}  # by evaluation key


class RunKeyHasher:
    """Computes the keys of runs and evaluations, as the release that created the study did."""

    def __init__(self, data_hash: str, release: str):
        self.data_hash = data_hash
        self._release = release
        self._hash_file_content = cache(_hash_file_content)

    def compute_run_key(self, config: Config) -> str:
        """Hash the training settings, the content of the files that they name, and the data."""
        sections = dump_config_for_release(config, self._release)
        for name in _POSTPROCESSING_SECTIONS:
            del sections[name]
        values = {
            key: self._hash_file_content(value) if is_path_value(key, value) else value
            for key, value in flatten_mapping(sections)
            if key not in _UNHASHED_KEYS
        }
        return hash_json([values, self.data_hash, self._release])

    def compute_evaluation_key(self, config: Config) -> str:
        """Hash the post-processing settings, which do not require another training run."""
        sections = dump_config_for_release(config, self._release)
        return hash_json({name: sections[name] for name in _POSTPROCESSING_SECTIONS})


def hash_json(value: Any) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `value` in JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_result(run_directory: Path) -> RunResult | None:
    """Return the run's result, or None if it has not finished.

    Raises:
        UserError: The file is corrupt or has a newer format.
    """
    path = run_directory / RESULT_FILE
    if not path.exists():
        return None
    try:
        return _read_versioned_json(path, RunResult)
    except msgspec.DecodeError as error:
        raise UserError(
            f"{path} is corrupt: {error}. Delete {run_directory} to train the run again."
        ) from None


def write_result(run_directory: Path, result: RunResult) -> None:
    """Write result.json atomically, and create `run_directory` if necessary."""
    run_directory.mkdir(parents=True, exist_ok=True)
    _write_versioned_json(run_directory / RESULT_FILE, result)


def resolve_study_directory(out: StrPath | None, study_name: str, config: DataConfig) -> Path:
    """Return `out`, or a default named after the study and the data, which a rerun finds again.

    Raises:
        UserError: The directory is neither empty nor a study directory.
    """
    data_path = Path(config.path or "")
    if data_path.is_file() and data_path.stem in ("data", "dataset"):
        data_path = data_path.parent
    default_name = f"{study_name}-{data_path.stem}" if data_path.stem else study_name
    directory = resolve_output_directory(out or Path("runs", default_name), output_names=())
    if not ((directory / METADATA_FILE).is_file() or is_unused_directory(directory)):
        raise UserError(f"{directory} is not empty and is not a study. Use another --out.")
    return directory


def read_study_metadata(directory: Path, kind: str) -> StudyMetadata:
    """Return the metadata of the study in `directory`, or that of a new study of this `kind`.

    Raises:
        UserError: study.json is corrupt, or belongs to another command or a newer release.
    """
    path = directory / METADATA_FILE
    if not path.exists():
        return StudyMetadata(kind, VERSION)
    try:
        metadata = _read_versioned_json(path, StudyMetadata)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is corrupt: {error}.") from None
    if metadata.kind != kind:
        raise UserError(f"{directory} is the output of `yolo4 {metadata.kind}`. Use another --out.")
    if is_earlier_release(VERSION, metadata.release):
        raise UserError(
            f"{path} was created by yolo4 {metadata.release}, and this is {VERSION}. Upgrade yolo4."
        )
    return metadata


@contextmanager
def lock_study_directory(directory: Path, metadata: StudyMetadata) -> Iterator[None]:
    """Lock `directory` within the block, and write study.json if the study is new."""
    with lock_directory(directory):
        # Another command may have created the study since `metadata` was read.
        read_study_metadata(directory, metadata.kind)
        if not (directory / METADATA_FILE).exists():
            _write_versioned_json(directory / METADATA_FILE, metadata)
        yield


def warn_if_no_run_is_reused(
    directory: Path, run_directories: Iterable[Path], release: str
) -> None:
    """Log a warning if the study has stored runs, and none of them is in `run_directories`."""
    stored_runs = set(directory.glob(f"{RUNS_SUBDIRECTORY}/*"))
    if stored_runs and stored_runs.isdisjoint(run_directories):
        sentences = [
            f"none of the {len(stored_runs)} run(s) in {directory} matches the current config and "
            "data, so all runs are trained again.",
            describe_reader_changes(release),
            "Use another --out to keep the existing reports.",
        ]
        log_warning(" ".join(filter(None, sentences)))


@contextmanager
def open_study_dataset(config: DataConfig) -> Iterator[tuple[DetectionDataset, str]]:
    """Yield the data set and a hash of its train and val splits. The test split is never read."""
    with open_training_dataset(config) as dataset:
        splits = [dataset.get_split("train"), dataset.get_split("val")]
        hashes = [(hash_labels(split, dataset.classes), hash_images(split)) for split in splits]
        yield dataset, hash_json(hashes)


def _hash_file_content(name: str) -> str:
    """Hash a file, or each weights file in a directory. Stored run keys depend on this formula."""
    path = Path(name)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return hash_json([hash_model_files(str(file)) for file in files])


def _read_versioned_json(path: Path, schema: type[T]) -> T:
    content = path.read_bytes()
    version = msgspec.json.decode(content, type=dict).get("yolo4_format")
    check_format_version(path, version, FORMAT_VERSION)
    return msgspec.json.decode(content, type=schema)


def _write_versioned_json(path: Path, value: msgspec.Struct) -> None:
    fields = {"yolo4_format": FORMAT_VERSION} | msgspec.to_builtins(value)
    write_atomically(path, msgspec.json.encode(fields))
