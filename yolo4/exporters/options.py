"""The options of an export. They are validated without importing torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from yolo4.errors import UserError, suggest_closest_name
from yolo4.exporters.base import Exporter
from yolo4.exporters.formats import EXPORTERS
from yolo4.file_io import resolve_output_directory


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `yolo4 export`. An invalid combination raises UserError."""

    format: str
    precision: str
    nms: bool
    has_data: bool
    tolerance: float | None  # the maximum drop in AP; None for the precision's default

    def __post_init__(self) -> None:
        if self.format not in EXPORTERS:
            choices = " | ".join(EXPORTERS)
            suggestion = suggest_closest_name(self.format, EXPORTERS)
            raise UserError(f"--format is {self.format}; expected {choices}.{suggestion}")
        if self.precision not in self.exporter.precisions:
            choices = " | ".join(self.exporter.precisions)
            raise UserError(f"--precision is {self.precision}; {self.format} has {choices}.")
        if self.nms and not self.exporter.can_embed_nms:
            formats = [name for name, exporter in EXPORTERS.items() if exporter.can_embed_nms]
            raise UserError(f"--nms is for --format {' | '.join(formats)}.")
        if self.precision == "int8" and not self.has_data:
            raise UserError("--precision int8 is calibrated and checked on your data: give --data.")
        if self.tolerance is not None and not self.has_data:
            raise UserError("--tolerance is a drop in AP, so it needs --data.")

    @property
    def exporter(self) -> Exporter:
        return EXPORTERS[self.format]

    def check_keys(self, keys: Iterable[str]) -> None:
        """Reject overridden config keys that the format cannot store."""
        self.exporter.check_keys(list(keys))

    def resolve_paths(self, destination: Path) -> list[Path]:
        """Return the files to write. `destination` is a directory, or a file with optional suffix.

        Raises:
            UserError: If one of the files exists.
        """
        path = destination / "model" if destination.is_dir() else destination
        suffixes = self.exporter.suffixes
        stem = path.stem if path.suffix.lower() in suffixes else path.name
        names = [stem + suffix for suffix in suffixes]
        output_directory = resolve_output_directory(path.parent, names)
        return [output_directory / name for name in names]
