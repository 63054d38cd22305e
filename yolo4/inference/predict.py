"""`predict`: runs a detector over files, and keeps its results through errors and signals."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from itertools import groupby, takewhile
from pathlib import Path

import numpy as np

from yolo4.data.coco_json import DETECTIONS_FILE
from yolo4.data.images import read_image_header
from yolo4.errors import UserError
from yolo4.file_io import StrPath, lock_outputs, resolve_output_directory
from yolo4.inference.detector import Detector
from yolo4.inference.result_writer import ResultWriter
from yolo4.inference.sources import list_media
from yolo4.inference.video import is_video, read_frame_rate
from yolo4.interrupts import defer_interrupts
from yolo4.log import log_info
from yolo4.structures.detections import Detections

PROGRESS_INTERVAL = 500  # frames of a video between log messages


def predict_files(
    detector: Detector,
    sources: list[StrPath],
    output_directory: Path,
    draw: bool,
    write_labels: bool,
) -> Path:
    """Write the results for `sources`, and return `output_directory`.

    At most two batches are held in memory.

    Args:
        sources: Files, directories and globs.
        draw: Write each image and video with its boxes.
        write_labels: Write YOLO label files.

    Raises:
        UserError: After the completed results are written, if a source was unreadable or a signal
            interrupted the run.
    """
    paths = _list_unique_media(sources)
    _require_readable_file(paths)
    writer = ResultWriter(output_directory, paths, detector.category_ids, draw, write_labels)
    source_directories = filter(Path.is_dir, (Path(source).expanduser() for source in sources))
    resolve_output_directory(output_directory, writer.list_outputs(), source_directories)

    errors: list[UserError] = []
    with (
        lock_outputs(output_directory, [DETECTIONS_FILE]),
        defer_interrupts() as is_signaled,
        closing(writer),
    ):
        writer.create_files(detector.classes)
        results = takewhile(lambda _: not is_signaled(), detector.stream(paths, errors.append))
        object_count = sum(
            _write_file_results(writer, path, file_results)
            for path, file_results in groupby(results, lambda result: result[1].path or Path())
        )
    log_info(
        f"{object_count} objects in {writer.image_count} images. "
        f"The results are in {output_directory}"
    )
    causes = [str(error) for error in errors]
    if is_signaled():
        causes.append("Interrupted by a signal.")
    if causes:
        heading = f"the results in {output_directory} are incomplete:"
        raise UserError("\n  ".join([heading, *causes]))
    return output_directory


def _list_unique_media(sources: list[StrPath]) -> list[Path]:
    # Unlike Path.resolve, abspath keeps a symbolic link distinct from its target.
    paths = {os.path.abspath(path): path for source in sources for path in list_media(source)}  # noqa: PTH100
    return list(paths.values())


def _require_readable_file(paths: list[Path]) -> None:
    """Fail before any output exists if no file has a valid header."""
    messages = []
    for path in paths:
        try:
            if is_video(path):
                read_frame_rate(path)
            else:
                read_image_header(path)
        except UserError as error:
            messages.append(str(error))
        else:
            return
    raise UserError("\n".join(messages) or "sources is empty.")


def _write_file_results(
    writer: ResultWriter, path: Path, results: Iterable[tuple[np.ndarray, Detections]]
) -> int:
    """Write and summarize the results of one source file. Return its object count."""
    name = writer.names[path]
    class_counts = Counter[str]()
    frame_count = 0
    for pixels, detections in results:
        writer.write(path, pixels, detections)
        class_counts.update(detections.names)
        if detections.frame is not None:
            frame_count += 1
        if detections.frame and detections.frame % PROGRESS_INTERVAL == 0:
            log_info(f"{name}: frame {detections.frame}")
    summary = ", ".join(f"{count} {label}" for label, count in class_counts.most_common())
    message = f"{name}: {summary or 'no detections'}"
    if frame_count:
        message += f" in {frame_count} frames"
    log_info(message)
    return class_counts.total()
