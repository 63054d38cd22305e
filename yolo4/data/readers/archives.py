"""Data sets in .zip archives. Each command extracts its own copy, which is never stale."""

import atexit
import shutil
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path, PurePosixPath

from yolo4.data.readers.paths import MAX_DEPTH
from yolo4.errors import UserError

MAX_FILE_COUNT = 5_000_000
MAX_TOTAL_BYTES = 512 << 30
MAX_COMPRESSION_RATIO = 200
RATIO_CHECK_MIN_BYTES = 256 << 20  # smaller content may have any compression ratio
_ADVICE = "Extract it, and pass the directory."


def extract_archive(archive: Path) -> Path:
    """Extract `archive` into a temporary directory, which is deleted when the process exits.

    The directory has the archive's name, so that paths in messages identify the archive.

    Raises:
        UserError: If the archive is corrupt, exceeds a limit, or has a path outside its root.
    """
    status = archive.stat()
    return _extract_once(archive.resolve(), status.st_size, status.st_mtime_ns)


@cache
def _extract_once(archive: Path, archive_bytes: int, _mtime_ns: int) -> Path:
    temporary_directory = Path(tempfile.mkdtemp(prefix="yolo4-"))
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    directory = temporary_directory / archive.name
    directory.mkdir()
    try:
        with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zip_file:
            members = zip_file.infolist()
            _check_sizes(archive, archive_bytes, members, shutil.disk_usage(directory).free)
            for member in members:
                member.filename = member.filename.replace("\\", "/")  # from some Windows tools
                _check_member_path(archive, member.filename)
            zip_file.extractall(directory, members)
    except UnicodeDecodeError as error:
        raise UserError(f"{archive}: the name {error.object!r} is not UTF-8. {_ADVICE}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise UserError(f"{archive}: it cannot be extracted ({error}). {_ADVICE}") from None
    return directory


def _check_sizes(
    archive: Path, archive_bytes: int, members: list[zipfile.ZipInfo], free_bytes: int
) -> None:
    total_bytes = sum(member.file_size for member in members)
    ratio_limit_bytes = max(RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * archive_bytes)
    if len(members) > MAX_FILE_COUNT or total_bytes > min(MAX_TOTAL_BYTES, ratio_limit_bytes):
        raise UserError(
            f"{archive}: {len(members):,} files of {total_bytes:,} bytes exceed the limit of "
            f"{MAX_FILE_COUNT:,} files, {MAX_TOTAL_BYTES >> 30} GiB, or {MAX_COMPRESSION_RATIO} "
            "times the archive's size."
        )
    if total_bytes > free_bytes:
        raise UserError(
            f"{archive}: extracting it needs {total_bytes:,} bytes, and {tempfile.gettempdir()} "
            f"has {free_bytes:,} free."
        )


def _check_member_path(archive: Path, name: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or len(path.parts) > MAX_DEPTH:
        raise UserError(
            f"{archive}: {name[:200]!r} is outside the archive's root, "
            f"or exceeds the limit of {MAX_DEPTH} levels."
        )
