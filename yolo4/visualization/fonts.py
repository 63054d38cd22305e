"""Finds an installed font that has the glyphs of a caption."""

from functools import cache
from pathlib import Path

from PIL import ImageFont

from yolo4.log import log_warning_once

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def find_font(text: str, size: int) -> Font | None:
    """Return a font of `size` pixels that can draw `text`, or None if none is installed."""
    if text.isascii():
        return _load_font(None, size)
    non_ascii_characters = {character for character in text if not character.isascii()}
    path = _find_font_path("".join(sorted(non_ascii_characters)))
    return _load_font(path, size) if path else None


@cache
def _load_font(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@cache
def _find_font_path(characters: str) -> str | None:
    required_code_points = set(map(ord, f"{characters}0."))  # a caption also has a score
    for path in _list_font_paths():
        if required_code_points <= _read_code_points(path):
            return path
    log_warning_once(
        "no installed font can draw some class names, so captions show class indices. "
        "Install Noto fonts."
    )
    return None


@cache
def _list_font_paths() -> list[str]:
    """Return matplotlib's font (Greek, Cyrillic, Hebrew, Arabic), then regular styles first."""
    from matplotlib import font_manager

    system_paths = sorted(
        font_manager.findSystemFonts(),
        key=lambda path: ("regular" not in path.lower(), len(Path(path).stem), path),
    )
    return [font_manager.findfont("DejaVu Sans"), *system_paths]


@cache
def _read_code_points(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()
