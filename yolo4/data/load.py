"""Detects the format of a data set, and reads it."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from yolo4.config.schema import DataConfig
from yolo4.config.yaml_parser import read_yaml
from yolo4.data.dataset import DetectionDataset
from yolo4.data.downloads import format_download_hint
from yolo4.data.holdout import ensure_val_split
from yolo4.data.images import IMAGE_SUFFIXES
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.archives import extract_archive
from yolo4.data.readers.coco import find_label_files, read_coco
from yolo4.data.readers.dataset_config import (
    YAML_SUFFIXES,
    is_dataset_config,
    read_darknet_dataset,
    read_yaml_dataset,
)
from yolo4.data.readers.paths import (
    SPLITS,
    FileListing,
    find_dataset_root,
    list_file_names,
    select_files,
)
from yolo4.data.readers.unused_files import report_unused_files, report_unused_frames
from yolo4.data.readers.voc import read_voc
from yolo4.data.readers.yolo import read_yolo_directory
from yolo4.data.synthetic import generate_shapes
from yolo4.data.validation import check_labels
from yolo4.errors import UserError
from yolo4.file_io import StrPath
from yolo4.log import log_warning


def load_dataset(source: StrPath, split: str | None = None) -> DetectionDataset:
    """Read a data set, and log its warnings.

    Args:
        source: Its directory, data set config file, COCO .json file or .zip archive.
        split: If the data set has this split, issues in its other splits are ignored.

    Raises:
        UserError: For the first issue whose severity is "error".
    """
    issues = IssueCollector()
    dataset = load_dataset_collecting_issues(source, issues)
    issues.merge_splits([split] if split in dataset.splits else SPLITS)
    raise_or_warn(issues, source)
    return dataset


def raise_or_warn(issues: IssueCollector, source: StrPath) -> None:
    """Raise a UserError for the first error in `issues`. If there is none, log each warning."""
    if errors := issues.filter_by_severity("error"):
        remaining_count = sum(issue.count for issue in errors) - 1
        advice = errors[0].remedy
        if remaining_count:
            command = shlex.join(["yolo4", "check", str(source)])
            advice = f"`{command}` shows {remaining_count:,} more."
        raise UserError(f"{errors[0].examples[0].rstrip('.')}. {advice}")
    for issue in issues.filter_by_severity("warning"):
        log_warning(str(issue))


def load_dataset_collecting_issues(source: StrPath, issues: IssueCollector) -> DetectionDataset:
    """Read the valid part of the data set at `source`, and add the rest to `issues`.

    Raises:
        UserError: If the format or the classes cannot be determined, or there is no valid image.
    """
    path = Path(source).expanduser()
    if not path.exists():
        advice = format_download_hint(path) or "Pass its directory or its config file."
        raise UserError(f"{path}: no such data set. {advice}")
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix in YAML_SUFFIXES and "unpack" in read_yaml(path).value:  # a download manifest
        if not path.with_suffix("").is_dir():
            command = shlex.join(["yolo4", "download", str(path), "--to", str(path.parent)])
            raise UserError(f"{path}: the data set is not downloaded yet. To fetch it: {command}")
        path = path.with_suffix("")
    directory = extract_archive(path) if suffix == ".zip" else path
    if directory.is_dir():
        root = find_dataset_root(directory)
        listing = list_file_names(root)
        dataset, label_suffix, used_files = _read_directory(root, listing, issues)
        report_unused_files(dataset, listing, label_suffix, used_files, issues)
    else:
        dataset = _read_file(path, issues)
        report_unused_files(dataset, {}, "", [], issues)
    report_unused_frames(dataset, issues)
    splits = {name: split for name in SPLITS if (split := dataset.splits.get(name))}
    if not splits:
        issues.merge_splits(SPLITS)
        raise_or_warn(issues, source)
        raise UserError(f"{path}: the data set has no images.")
    return replace(dataset, source=path, splits=splits)


@contextmanager
def open_training_dataset(config: DataConfig) -> Iterator[DetectionDataset]:
    """Yield the data set at `config.path`, or a synthetic one that is deleted on exit."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = config.path or generate_shapes(Path(temporary_directory, "data"), config.generate)
        yield load_training_dataset(source, config)


def load_training_dataset(source: StrPath, config: DataConfig) -> DetectionDataset:
    """Read and check a data set, and return it with both a train and a val split.

    Raises:
        UserError: If either split has an error, or the train split has no objects.
    """
    issues = IssueCollector()
    dataset = load_dataset_collecting_issues(source, issues)
    check_labels(dataset, config, issues)
    issues.merge_splits(["train", "val"])
    raise_or_warn(issues, source)
    dataset = ensure_val_split(dataset, config)
    if dataset.get_split("train").crowd.all():
        raise UserError(f"{source}: its only labeled images are those held out for validation.")
    return dataset


def _read_file(path: Path, issues: IssueCollector) -> DetectionDataset:
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return read_yaml_dataset(path, issues)
    if suffix == ".data":
        return read_darknet_dataset(path, issues)
    if suffix == ".json":
        label_file = path.absolute()
        return read_coco(path, label_file.parent.parent, [label_file], issues)
    raise UserError(f"{path}: expected a directory, a .zip, or a .yaml, .data or COCO .json file.")


def _read_directory(
    root: Path, listing: FileListing, issues: IssueCollector
) -> tuple[DetectionDataset, str, list[Path]]:
    """Return the data set, the suffix of its label files, and its config or COCO files."""
    candidates = select_files(listing, (*YAML_SUFFIXES, ".data", ".json"))
    if config_file := _find_dataset_config(root, candidates):
        return _read_file(config_file, issues), ".txt", [config_file]
    if label_files := find_label_files(candidates):
        return read_coco(root, root, label_files, issues), ".json", label_files
    images = select_files(listing, IMAGE_SUFFIXES)
    if not images:
        raise UserError(f"{root}: the data set has no images.")
    if xml_files := select_files(listing, (".xml",)):
        text_files = select_files(listing, (".txt",))
        _check_single_format(root, images, xml_files, text_files)
        return read_voc(root, images, xml_files, text_files, issues), ".xml", []
    return read_yolo_directory(root, listing, images, issues), ".txt", []


def _find_dataset_config(root: Path, candidates: list[Path]) -> Path | None:
    config_files = [file for file in candidates if is_dataset_config(file, root)]
    preferred = [file for file in config_files if file.stem in ("data", "dataset")] or config_files
    if len(preferred) > 1:
        paths = ", ".join(map(str, config_files))
        raise UserError(f"{root} has several data set config files. Pass one as --data: {paths}.")
    return preferred[0] if preferred else None


def _check_single_format(
    root: Path, images: list[Path], xml_files: list[Path], text_files: list[Path]
) -> None:
    """Reject a VOC data set in which an image has YOLO labels only."""
    text_stems = {file.stem for file in text_files if file.stat().st_size}
    if not text_stems:
        return
    stems_without_xml = {image.stem for image in images} - {file.stem for file in xml_files}
    if yolo_stems := text_stems & stems_without_xml:
        raise UserError(
            f"{root} has VOC labels such as {xml_files[0]}, and {min(yolo_stems)} has only YOLO "
            "text. Remove one format, or add a data.yaml to select the text."
        )
