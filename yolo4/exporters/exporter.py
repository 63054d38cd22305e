"""`export`: writes the files to a temporary directory, verifies them, and then renames them."""

import tempfile
from pathlib import Path

from yolo4.data.dataset import DetectionDataset
from yolo4.errors import UserError
from yolo4.exporters.options import ExportOptions
from yolo4.exporters.samples import load_calibration_batches
from yolo4.exporters.verification import verify_export
from yolo4.log import log_info
from yolo4.serialization.bundle import ModelBundle


def export_model(
    model: ModelBundle, options: ExportOptions, paths: list[Path], dataset: DetectionDataset | None
) -> None:
    """Write `model` to `paths`, or write nothing if the files fail verification.

    Args:
        paths: One for each suffix of the format, in the same directory.
        dataset: Calibrates INT8, and adds a comparison of AP to the verification.

    Raises:
        UserError: If the format cannot store the model, a write fails, or the outputs differ.
    """
    model = options.exporter.prepare_model(model, options)
    try:
        _write_verified_files(model, options, paths, dataset)
    except OSError as error:
        raise UserError(f"{paths[0]}: cannot be written: {error.strerror or error}.") from None
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    log_info(f"Wrote {', '.join(map(str, paths))} ({megabytes:.1f} MB)")


def _write_verified_files(
    model: ModelBundle, options: ExportOptions, paths: list[Path], dataset: DetectionDataset | None
) -> None:
    calibration_batches = []
    if dataset and options.precision == "int8":
        calibration_batches = load_calibration_batches(dataset, model.config)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=paths[0].parent) as directory:
        temporary_paths = [Path(directory, path.name) for path in paths]
        options.exporter.write(model, temporary_paths, options, calibration_batches)
        exported = options.exporter.read(temporary_paths, model)
        if exported.classes != model.classes:
            raise UserError(f"{paths[-1]}: --format {options.format} changes the class names.")
        verify_export(model, exported._replace(config=model.config), options, dataset)
        for temporary_path, path in zip(temporary_paths, paths, strict=True):
            temporary_path.rename(path)
