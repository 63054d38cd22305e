"""The files that `predict` writes: detections.json, drawn images and videos, and YOLO labels."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from yolo4.data.coco_json import DETECTIONS_FILE, append_detections, write_json
from yolo4.data.dataset import CocoId, make_unique_names
from yolo4.data.images import is_image
from yolo4.errors import UserError
from yolo4.inference.pages import is_multi_page
from yolo4.inference.result_formats import convert_to_coco, format_yolo_labels
from yolo4.inference.video import VideoWriter, is_video, read_frame_rate
from yolo4.serialization.names_file import write_names_file
from yolo4.structures.detections import Detections

CLASSES_FILE = "classes.txt"
LABELS_DIRECTORY = "labels"
FRAMES_DIRECTORY = "images"


class ResultWriter:
    """Each result is on disk when `write` returns. A video is playable after `close`."""

    def __init__(
        self,
        directory: Path,
        paths: list[Path],
        category_ids: Mapping[str, CocoId],
        draw: bool,
        write_labels: bool,
    ):
        self.names = dict(zip(paths, make_unique_names(paths), strict=True))
        self.image_count = 0
        self._directory = directory
        self._category_ids = category_ids
        self._draws = draw
        self._writes_labels = write_labels
        self._sequence_paths = {path for path in paths if is_video(path) or is_multi_page(path)}
        self._video_writers: dict[Path, VideoWriter] = {}  # at most one is open
        if draw:
            drawn_names = {path: self._get_drawn_name(path) for path in paths}
            self._check_unique_outputs(drawn_names, "an output file")
        if write_labels:
            self._check_label_names()

    def list_outputs(self) -> list[str]:
        """Return the files and directories to be created, relative to the output directory."""
        outputs = [DETECTIONS_FILE]
        if self._draws:
            outputs += map(self._get_drawn_name, self.names)
        if self._writes_labels:
            outputs += [CLASSES_FILE, LABELS_DIRECTORY]
            if self._sequence_paths:
                outputs.append(FRAMES_DIRECTORY)
        return outputs

    def create_files(self, classes: Sequence[str]) -> None:
        if self._writes_labels:
            write_names_file(self._directory / CLASSES_FILE, classes)
        write_json(self._directory / DETECTIONS_FILE, [])

    def write(self, path: Path, pixels: np.ndarray, detections: Detections) -> None:
        self.image_count += 1
        # JSON cannot store the surrogates that represent a file name's non-UTF-8 bytes.
        file_name = self.names[path].encode(errors="backslashreplace").decode()
        rows = convert_to_coco(detections, self.image_count, file_name, self._category_ids)
        append_detections(self._directory / DETECTIONS_FILE, rows)
        if self._writes_labels:
            self._write_labels(path, pixels, detections)
        if self._draws:
            self._write_drawn_image(path, detections.draw(pixels), detections.frame)

    def close(self) -> None:
        if self._video_writers:
            _, video_writer = self._video_writers.popitem()
            video_writer.close()

    def _write_drawn_image(self, path: Path, image: Image.Image, frame_index: int | None) -> None:
        name = self._get_drawn_name(path)
        if not is_video(path):
            if frame_index is not None:
                name += f"/{frame_index:06}.jpg"
            image.save(self._prepare_path(name), quality=90, compress_level=1)
            return
        if path not in self._video_writers:
            self.close()
            self._video_writers[path] = VideoWriter(self._prepare_path(name), read_frame_rate(path))
        self._video_writers[path].write(np.asarray(image))

    def _write_labels(self, path: Path, pixels: np.ndarray, detections: Detections) -> None:
        """Write the label file, and a frame or page too, since labeling tools need an image."""
        stem = self._get_stem(path)
        if detections.frame is not None:
            stem += f"_{detections.frame:06}"
            frame_path = self._prepare_path(f"{FRAMES_DIRECTORY}/{stem}.jpg")
            Image.fromarray(pixels).save(frame_path, quality=95)
        text = format_yolo_labels(detections, pixels.shape[1], pixels.shape[0])
        self._prepare_path(f"{LABELS_DIRECTORY}/{stem}.txt").write_text(text)

    def _get_drawn_name(self, path: Path) -> str:
        name = self.names[path]
        if is_video(path):
            return name if name.lower().endswith(".mp4") else f"{name}.mp4"
        if path in self._sequence_paths:
            return f"{name}.pages"
        return name if is_image(path) else f"{name}.jpg"

    def _get_stem(self, path: Path) -> str:
        return str(Path(self.names[path]).with_suffix(""))

    def _check_label_names(self) -> None:
        stems = {path: self._get_stem(path) for path in self.names}
        self._check_unique_outputs(stems, "a label file")
        sequence_paths = {stems[path]: path for path in self._sequence_paths}
        for path in stems.keys() - self._sequence_paths:
            # clip_000007.jpg has the same label file as frame 7 of clip.mp4.
            if (prefix := re.sub(r"_\d{6}$", "", stems[path])) in sequence_paths:
                raise self._make_conflict_error(sequence_paths[prefix], path, "a label file")

    def _check_unique_outputs(self, outputs: dict[Path, str], description: str) -> None:
        first_paths: dict[str, Path] = {}
        for path, output in outputs.items():
            if (other := first_paths.setdefault(output, path)) != path:
                raise self._make_conflict_error(other, path, description)

    def _make_conflict_error(self, first: Path, second: Path, description: str) -> UserError:
        names = f"{self.names[first]} and {self.names[second]}"
        return UserError(f"{names} would share {description}. Rename one of them.")

    def _prepare_path(self, name: str) -> Path:
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
