"""Size-limited reads, atomic writes, and the validation and locking of output directories."""

import itertools
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from yolo4.errors import UserError

StrPath = str | os.PathLike[str]
LOCK_FILE = ".lock"
LOCK_TIMEOUT_SECONDS = 6  # the loader workers of a killed run hold its lock for up to 5 s
RUNS_DIRECTORY = Path("runs")


def get_resource_directory(name: str) -> Path:
    """Return `configs` or `data`, which are inside the package in a wheel, and else beside it."""
    package_directory = Path(__file__).parent
    if (package_directory / "shipped").is_dir():
        return package_directory / "shipped" / name
    return package_directory.parent / name


def read_text(path: Path, limit_mib: int = 256) -> str:
    """Return the content of a UTF-8 file, without its byte order mark.

    Raises:
        UserError: If the file is unreadable, larger than `limit_mib` MiB, or not UTF-8.
    """
    try:
        if path.stat().st_size > limit_mib << 20:
            raise UserError(f"{path}: larger than the limit of {limit_mib} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds and is else removed."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(
    path: Path, content: bytes | memoryview, backup_path: Path | None = None
) -> None:
    """Write `content` so that a power failure or a full disk leaves a complete old or new file.

    With `backup_path`, an existing file at `path` is moved there.
    """
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        if backup_path and path.exists():
            path.replace(backup_path)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. The operating system releases the lock of a dead process.

    Raises:
        UserError: If another process holds the lock for LOCK_TIMEOUT_SECONDS.
    """
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / LOCK_FILE).acquire(timeout=LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise UserError(f"{directory} is in use: another yolo4 is running in it.") from None
    with lock:
        yield


@contextmanager
def reserve_directory(out: StrPath | None, default_name: str) -> Iterator[Path]:
    """Yield `out`, or else a new directory under runs/, which is removed if it stays empty."""
    if out is not None:
        yield Path(out).expanduser()
        return
    with _create_directories(RUNS_DIRECTORY):
        for number in itertools.count(1):
            suffix = f"-{number}" if number > 1 else ""
            directory = RUNS_DIRECTORY / f"{default_name}{suffix}"
            with suppress(FileExistsError):
                directory.mkdir()  # atomic, so concurrent commands get different directories
                break
        try:
            yield directory
        finally:
            _remove_if_empty(directory)


@contextmanager
def lock_outputs(directory: Path, names: Sequence[str]) -> Iterator[None]:
    """Create `directory`, and give this process the exclusive right to create `names` in it."""
    import filelock

    with _create_directories(directory), ExitStack() as stack:
        for name in names:
            lock_path = directory / f".{name}{LOCK_FILE}"
            try:
                lock = filelock.FileLock(lock_path).acquire(timeout=0)
            except filelock.Timeout:
                raise UserError(
                    f"{directory / name} is being written by another yolo4. Give another --out."
                ) from None
            stack.callback(lock_path.unlink, missing_ok=True)
            stack.enter_context(lock)
        resolve_output_directory(directory, names)  # the previous lock holder may have written them
        yield


@contextmanager
def _create_directories(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove the new ones that are empty."""
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for path in missing_directories:
            _remove_if_empty(path)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def resolve_output_directory(
    out: StrPath,
    output_names: Iterable[str] | None = None,
    protected_directories: Iterable[Path] = (),
) -> Path:
    """Validate `out` as an output directory, and return it without creating it.

    Args:
        out: The directory that the user gave.
        output_names: The files that will be written. If None, the directory must be empty.
        protected_directories: Dataset directories, which `out` must be outside of.

    Raises:
        UserError: If `out` is a file, is inside a protected directory, or has existing outputs.
    """
    directory = Path(out).expanduser()
    for data_directory in protected_directories:
        if directory.resolve().is_relative_to(data_directory.resolve()):
            raise UserError(
                f"{directory} is inside the data at {data_directory}. Give an --out outside it."
            )
    if directory.is_file():
        raise UserError(f"{directory} is a file. Give a directory as --out.")
    if output_names is None and not is_unused_directory(directory):
        raise UserError(
            f"{directory} already exists and is not empty. Give another --out, "
            f"or resume a run there with: {format_resume_command(directory)}"
        )
    for name in output_names or ():
        if (directory / name).exists():
            raise UserError(f"{directory / name} already exists. Give another --out.")
    return directory


def format_resume_command(run_directory: Path, trust_code: bool = False) -> str:
    """Return the shell command that resumes the run in `run_directory`."""
    command = ["yolo4", "train", "--resume", str(run_directory)]
    if trust_code:
        command.append("--trust-code")
    return shlex.join(command)


def is_unused_directory(directory: Path) -> bool:
    """Return whether `directory` is missing, or has only a killed run's lock and partial files."""
    return all(path.name == LOCK_FILE or path.match(".*.partial") for path in directory.glob("*"))


def check_format_version(path: Path, stored_version: object, current_version: int) -> int:
    """Return `stored_version`, the format version that was read from `path`, as an integer.

    Raises:
        UserError: If it is None, or not from 1 to `current_version`.
    """
    if stored_version is None:
        raise UserError(f"{path} was not written by yolo4.")
    if str(stored_version) not in map(str, range(1, current_version + 1)):
        raise UserError(
            f"{path} has format {stored_version}; this release reads up to {current_version}. "
            "Upgrade yolo4."
        )
    return int(str(stored_version))
