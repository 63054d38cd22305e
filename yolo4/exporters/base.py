"""The interface of exporters."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from yolo4.exporters.options import ExportOptions
    from yolo4.serialization.bundle import ExportedModel, ModelBundle


class Exporter(Protocol):
    """Writes one file format, and reads it back for verification.

    An exporter subclasses this, and has an entry in `formats.EXPORTERS`. Its methods import what
    they need when called, so that options are checked without importing torch.

    Attributes:
        suffixes: Of the files that it writes. The first file has the weights.
        precisions: The valid values of `--precision`.
        can_embed_nms: Whether it accepts `--nms`.
    """

    suffixes: ClassVar[tuple[str, ...]]
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)
    can_embed_nms: ClassVar[bool] = False

    def check_keys(self, keys: Sequence[str]) -> None:
        """Raise UserError if the format cannot store one of these overridden config keys."""
        return

    def prepare_model(self, model: ModelBundle, options: ExportOptions) -> ModelBundle:
        """Return `model` as the format can store it, or raise UserError if it cannot."""
        return model

    def write(
        self,
        model: ModelBundle,
        paths: list[Path],
        options: ExportOptions,
        calibration_batches: list[Tensor],
    ) -> None:
        """Write one file for each suffix to `paths`.

        Args:
            calibration_batches: [1, 3, H, W] images in 0..1 for INT8, and otherwise empty.
        """

    def read(self, paths: list[Path], source: ModelBundle) -> ModelBundle | ExportedModel:
        """Return the model in the files that `write` has just written from `source`."""
