"""Reads the inputs of `predict`: files, directories, globs, videos, and images in memory."""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from yolo4.data.images import IMAGE_SUFFIXES, convert_to_rgb, is_image, read_image
from yolo4.data.readers.paths import list_files
from yolo4.errors import FrameError, UserError
from yolo4.file_io import StrPath
from yolo4.inference.pages import is_multi_page, read_pages
from yolo4.inference.video import VIDEO_SUFFIXES, is_video, read_video
from yolo4.log import log_warning
from yolo4.system import map_in_threads

Source = StrPath | np.ndarray | Image.Image | torch.Tensor
ErrorHandler = Callable[[UserError], None]


class Frame(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] uint8 RGB
    path: Path | None = None
    frame_index: int | None = None  # in its video or multi-page image


def read_frames(
    sources: Source | Iterable[Source], chunk_size: int = 1, on_error: ErrorHandler | None = None
) -> Iterator[Frame]:
    """Lazily yield every image, page and video frame of `sources`, in order.

    Args:
        chunk_size: The maximum number of image files that threads decode together.
        on_error: As for `Detector.stream`.
    """
    for group in _group_sources(sources):
        results = map_in_threads(_read_source, _expand_paths(group), chunk_size)
        for result in chain.from_iterable(results):
            if isinstance(result, Frame):
                yield result
            elif on_error:
                on_error(result)
            elif isinstance(result, FrameError):
                log_warning(str(result))
            else:
                raise result


def _group_sources(sources: Source | Iterable[Source]) -> Iterator[Iterable[Source]]:
    """Yield the groups of sources that may be read ahead.

    A generator is not advanced early, since its next source may overwrite the current one.
    """
    if isinstance(sources, list | tuple):
        yield sources
    elif isinstance(sources, str | PathLike | np.ndarray | torch.Tensor):
        yield [sources]
    elif isinstance(sources, Iterable):
        for source in sources:
            yield [source]
    else:
        yield [sources]


def _expand_paths(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        if isinstance(source, str | PathLike):
            yield from list_media(source)
        else:
            yield source


def _read_source(source: object) -> Iterable[Frame | UserError]:
    """Decode a single-image file. Other sources are lazy, so the caller's thread reads them."""
    if not isinstance(source, Path):
        return _read_batch(source)
    if is_video(source):
        return _enumerate_frames(source, read_video(source))
    if is_multi_page(source):
        return _enumerate_frames(source, read_pages(source))
    try:
        return [Frame(read_image(source), source)]
    except UserError as error:
        return [error]


def _read_batch(source: object) -> Iterator[Frame]:
    yield from map(Frame, _convert_to_batch(source))


def _enumerate_frames(
    path: Path, results: Iterator[np.ndarray | FrameError]
) -> Iterator[Frame | UserError]:
    try:
        for index, result in enumerate(results):
            yield result if isinstance(result, FrameError) else Frame(result, path, index)
    except UserError as error:
        yield error


def list_media(source: StrPath) -> list[Path]:
    """Return the images and videos of a file, a directory or a glob, and warn of other files.

    Raises:
        UserError: If there are none.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UserError(f"{path}: no such file or directory.")
    files: list[Path] = []
    for match in matches:
        files += list_files(match) if match.is_dir() else [match]
    media_paths: list[Path] = []
    skipped_by_suffix = defaultdict[str, list[Path]](list)
    for file in dict.fromkeys(files):
        if is_image(file) or is_video(file):
            media_paths.append(file)
        else:
            skipped_by_suffix[file.suffix.lower()].append(file)
    if not media_paths:
        suffixes = ", ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise UserError(f"{path}: no images or videos ({suffixes}) there.")
    for suffix, (first, *others) in skipped_by_suffix.items():
        skipped = f"{first} and {len(others)} more" if others else str(first)
        log_warning(f"skipped {skipped}: {suffix!r} is not a supported image or video suffix.")
    return media_paths


def _convert_to_batch(source: object) -> np.ndarray:
    """Return an in-memory image or batch as [N, H, W, 3] uint8."""
    array = source
    if isinstance(source, Image.Image):
        array = convert_to_rgb(source)
    elif isinstance(source, torch.Tensor) and source.ndim >= 3:
        tensor = source.detach().movedim(-3, -1)
        if tensor.is_floating_point() and ((tensor >= 0) & (tensor <= 1)).all():
            tensor = tensor.float().mul(255).round().byte()
        if tensor.dtype == torch.uint8:
            array = tensor.cpu().contiguous().numpy()
    if isinstance(array, np.ndarray) and _is_rgb_array(array):
        return array if array.ndim == 4 else array[None]
    raise UserError(
        "An image must be a path, a PIL image, a uint8 RGB array of [height, width, 3], "
        "or an RGB tensor of [3, height, width] that is uint8 or in 0..1."
    )


def _is_rgb_array(array: np.ndarray) -> bool:
    has_rgb_shape = array.ndim in (3, 4) and array.shape[-1] == 3
    return has_rgb_shape and array.dtype == np.uint8 and array.size > 0
