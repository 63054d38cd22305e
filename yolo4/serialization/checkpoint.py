"""The files that a run resumes from: the latest checkpoint, and the one before it."""

import io
import pickle
import zipfile
from pathlib import Path

import torch

from yolo4.errors import UserError
from yolo4.file_io import check_format_version, write_atomically
from yolo4.log import log_warning
from yolo4.serialization.migrations import State, migrate_checkpoint

FORMAT_VERSION = 3
CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE = "checkpoint.pt", "checkpoint.previous.pt"
_READ_ERRORS = (
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


def save_checkpoint(run_directory: Path, state: State) -> None:
    """Write `state` atomically, and keep the checkpoint that it replaces as the previous one."""
    buffer = io.BytesIO()
    torch.save({"yolo4_format": FORMAT_VERSION} | state, buffer)
    write_atomically(
        run_directory / CHECKPOINT_FILE,
        buffer.getbuffer(),
        backup_path=run_directory / PREVIOUS_CHECKPOINT_FILE,
    )


def load_checkpoint(run_directory: Path) -> State | None:
    """Return the latest valid checkpoint in the current format, or None if the run has none.

    Raises:
        UserError: If every checkpoint is corrupt, or one is from a newer release.
    """
    paths = [
        path
        for name in (CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE)
        if (path := run_directory / name).exists()
    ]
    for path in paths:
        if (state := _read_checkpoint(path)) is not None:
            if path != paths[0]:
                log_warning(
                    f"{paths[0]} is corrupt, so the run resumes from the previous checkpoint."
                )
            version = check_format_version(path, state.get("yolo4_format"), FORMAT_VERSION)
            return migrate_checkpoint(state, version, run_directory)
    if paths:
        raise UserError(
            f"{paths[0]}: the checkpoint is corrupt, and there is no valid earlier one. "
            "Delete it to start the run again, or fine-tune from last.safetensors."
        )
    return None


def _read_checkpoint(path: Path) -> State | None:
    """Return None for a corrupt file. Only tensors and plain values are unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                return None
        state = torch.load(path, map_location="cpu", weights_only=True)
    except _READ_ERRORS:
        return None
    return state if isinstance(state, dict) else {}
