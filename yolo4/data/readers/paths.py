"""Lists files and matches their names."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path

from yolo4.data.readers.split_names import is_standard_split_name
from yolo4.errors import UserError
from yolo4.file_io import read_text

SPLITS = ("train", "val", "test")
MAX_DEPTH = 64
# File names by directory. A large data set would be slow with a Path for each of its files.
FileListing = dict[Path, list[str]]


def list_files(directory: Path) -> list[Path]:
    """Return all files below `directory` that are not hidden, sorted."""
    listing = list_file_names(directory)
    return [parent / name for parent, names in listing.items() for name in names]


def list_file_names(root: Path) -> FileListing:
    """Return the sorted names of the files below `root` that are not hidden, by directory.

    Raises:
        UserError: If directories are nested more than MAX_DEPTH levels deep.
    """
    listing = {}
    visited = set()
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        directory = Path(parent)
        if len(directory.parts) > len(root.parts) + MAX_DEPTH:
            raise UserError(f"{root}: its directories exceed the limit of {MAX_DEPTH} levels.")
        visited.add(directory.resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if is_visible(name) and (directory / name).resolve() not in visited
        )
        listing[directory] = sorted(filter(is_visible, names))
    return listing


def select_files(listing: FileListing, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files of `listing` that have one of the lowercase `suffixes`, in any case."""
    return [
        directory / name
        for directory, names in listing.items()
        for name in names
        if name.lower().endswith(suffixes)
    ]


def is_visible(name: str) -> bool:
    """Return whether `name` is neither a hidden file nor macOS's archive metadata."""
    return not name.startswith(".") and name != "__MACOSX"


def list_directory(directory: Path) -> list[str]:
    """Return the sorted entry names, or [] if `directory` is not a readable directory."""
    try:
        return sorted(os.listdir(directory))  # noqa: PTH208
    except OSError:
        return []


def list_broken_links(directory: str) -> set[str]:
    """Return the names of the symbolic links in `directory` whose targets do not exist."""
    try:
        with os.scandir(directory) as entries:
            links = [entry for entry in entries if entry.is_symlink()]
    except OSError:
        return set()
    return {link.name for link in links if not os.path.exists(link)}  # noqa: PTH110


def fold_name(name: str) -> str:
    """Return a key that ignores case and Unicode normalization, as macOS file names do."""
    return unicodedata.normalize("NFC", name).casefold()


class NameIndex:
    """Matches names to a fixed set of candidates, in time independent of the size of that set."""

    def __init__(self, candidates: Iterable[str]):
        self._candidates = set(candidates)

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._candidates:
            index[fold_name(name)].append(name)
        return index

    def match(self, names: Collection[str]) -> dict[str, str]:
        """Return the candidate that each of `names` refers to, if any.

        Equal names match. The rest match by `fold_name`, where exactly one remaining name and one
        remaining candidate correspond.
        """
        matches = {name: name for name in names if name in self._candidates}
        keys = {
            name: key
            for name in names
            if name not in matches and (key := fold_name(name)) in self._by_folded_name
        }
        counts = Counter(keys.values())
        for name, key in keys.items():
            candidates = self._by_folded_name[key]
            remaining = [other for other in candidates if matches.get(other) != other]
            if counts[key] == len(remaining) == 1:
                matches[name] = remaining[0]
        return matches


def find_dataset_root(directory: Path) -> Path:
    """Descend through directories that have a single child, as extracting an archive creates."""
    for _ in range(MAX_DEPTH):
        entries = [path for path in islice(directory.iterdir(), 20) if is_visible(path.name)]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        (child,) = entries
        is_part_of_layout = child.name.lower() == "images" or is_standard_split_name(child.name)
        if is_part_of_layout and not any(child.glob("*.yaml")):
            break
        directory = child
    return directory


def find_existing_path(path: Path) -> Path | None:
    """Return `path` or its NFC or NFD normalization, whichever exists, or None."""
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path
    variants = (unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD"))
    return next(map(Path, filter(os.path.exists, variants)), None)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the line number, from 1, and the stripped text of each line that is not blank."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(line_number, text) for line_number, line in lines if (text := line.strip())]
