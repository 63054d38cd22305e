"""Maps the paths that a data set lists, possibly written on another machine, to local paths."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from yolo4.data.issues import IssueCollector
from yolo4.data.readers.paths import (
    MAX_DEPTH,
    NameIndex,
    find_existing_path,
    list_broken_links,
    list_directory,
)
from yolo4.data.readers.split_names import find_split_word, is_standard_split_name
from yolo4.errors import UserError

Parts = tuple[str, ...]
_BARE_NAME = re.compile(r"\w[\w.-]*")


class PathMapping(NamedTuple):
    """Replaces the first `strip_count` components of a path with the directory `base`."""

    strip_count: int
    base: Path


class _Match(NamedTuple):
    mapping: PathMapping
    directory: Path
    real_directory: str  # with symbolic links resolved
    names: dict[str, str]  # listed name -> name in `directory`


class PathResolver:
    """Resolves each list with one mapping: the first, by `strip_count`, that finds an entry.

    A listed directory that this mapping does not find may have a stale prefix of its own. Two
    different entries never resolve to one path by stripping, even from different lists.
    """

    def __init__(self, root: Path, issues: IssueCollector, keep_split_directory: bool = True):
        """With `keep_split_directory`, `/old/val/images` is never stripped to `images`."""
        self._root = root
        self._issues = issues
        self._keep_split_directory = keep_split_directory
        self._index_directory = cache(lambda path: NameIndex(["", "..", *list_directory(path)]))
        self._list_broken_links = cache(list_broken_links)
        self._resolve_directory = cache(os.path.realpath)
        # (real directory, name) -> the first entry that resolved to it, and whether it was stripped
        self._claims: dict[tuple[str, str], tuple[Parts, bool]] = {}

    def resolve_path(self, reference: str, bases: Sequence[Path], location: str) -> Path:
        """Return the local path of `reference`, or raise a UserError that names `location`."""
        (result,) = self.resolve_list([reference], bases, location)
        if isinstance(result, str):
            raise UserError(f"{location}: {result}")
        return result

    def resolve_list(
        self, references: Sequence[str], bases: Sequence[Path], location: str
    ) -> list[Path | str]:
        """Return the path of each reference, or a message with the cause of its failure."""
        entries = [_split_reference(reference) for reference in references]
        groups: dict[Parts, list[str]] = defaultdict(list)
        for parts in entries:
            groups[parts[:-1]].append(parts[-1])
        matches = self._match_groups(groups, list(dict.fromkeys(bases)), location)
        results: list[Path | str] = []
        for reference, parts in zip(references, entries, strict=True):
            match = matches.get(parts[:-1])
            name = match.names.get(parts[-1]) if match else None
            if (
                match is None
                or name is None
                or name in self._list_broken_links(match.real_directory)
            ):
                results.append(f"{reference} does not exist, here or under {self._root}.")
                continue
            path = match.directory / name
            is_stripped = match.mapping.strip_count > 0
            key = match.real_directory, name
            other, is_other_stripped = self._claims.setdefault(key, (parts, is_stripped))
            if other != parts and (is_stripped or is_other_stripped):
                other_reference = str(PurePosixPath(*other))
                missing = reference if is_stripped else other_reference
                second = other_reference if is_stripped else reference
                results.append(
                    f"{missing} does not exist, and both it and {second} resolve to {path}."
                )
            else:
                results.append(path)
        return results

    def _match_groups(
        self, groups: dict[Parts, list[str]], bases: list[Path], location: str
    ) -> dict[Parts, _Match]:
        """Return the match of each listed directory, given the names that are listed in it."""
        candidates = {
            directory: directory_matches
            for directory, names in groups.items()
            if (directory_matches := list(self._find_matches(directory, names, bases)))
        }
        if not candidates:
            return {}

        def get_priority(directory: Parts) -> tuple[int, int]:
            strip_count, base = candidates[directory][0].mapping
            return strip_count, bases.index(base)

        first_directory = min(candidates, key=get_priority)
        mapping = candidates[first_directory][0].mapping
        prefix = first_directory[: mapping.strip_count]
        matches = {
            directory: match
            for directory, directory_matches in candidates.items()
            for match in directory_matches
            if match.mapping == mapping and directory[: len(prefix)] == prefix
        }
        mapped_directories = {match.directory for match in matches.values()}
        for directory, directory_matches in candidates.items():
            has_other_prefix = directory[: len(prefix)] != prefix
            for match in directory_matches:
                strip_count = match.mapping.strip_count
                if (
                    strip_count == 0
                    or has_other_prefix
                    or match.directory in mapped_directories
                    or (strip_count < len(directory) and not _is_descendant(directory))
                ):
                    matches.setdefault(directory, match)
        for directory, match in matches.items():
            self._check_outside_root(directory, match, candidates[directory], location)
        return matches

    def _find_matches(
        self, directory: Parts, names: list[str], bases: list[Path]
    ) -> Iterator[_Match]:
        """Yield each mapping that finds any of `names`, in the order of priority."""
        max_strip_count = min(len(directory), MAX_DEPTH)
        if self._keep_split_directory and not any(map(find_split_word, names[:1])):
            for index in range(max(len(directory) - 2, 0), len(directory)):
                if is_standard_split_name(directory[index]):
                    max_strip_count = index
        for strip_count in range(max_strip_count + 1):
            remaining_bases = []
            for base in bases:
                local = find_existing_path(base.joinpath(*directory[strip_count:]))
                if local and (matched_names := self._index_directory(local).match(names)):
                    mapping = PathMapping(strip_count, base)
                    yield _Match(mapping, local, self._resolve_directory(local), matched_names)
                elif local and _is_descendant(directory):
                    continue  # the directory exists, so a same-named file above it is another file
                remaining_bases.append(base)
            bases = remaining_bases

    def _check_outside_root(
        self, directory: Parts, match: _Match, alternatives: list[_Match], location: str
    ) -> None:
        """Report a match outside the root that has an alternative inside it."""
        if len(alternatives) == 1:
            return
        name = next(iter(match.names))
        paths = [
            candidate.directory / candidate.names[name]
            for candidate in (match, *alternatives)
            if name in candidate.names
        ]
        real_paths = [Path(os.path.realpath(path)) for path in paths]
        root = self._resolve_directory(self._root)
        inside = next((path for path in real_paths if path.is_relative_to(root)), real_paths[0])
        if inside == real_paths[0]:
            return
        if ".." in directory:  # Roboflow writes ../train for the directory inside the root
            raise UserError(
                f"{location}: {PurePosixPath(*directory, name)} could be {real_paths[0]} or "
                f"{inside}. For the first, write its full path; for the second, leave out the dots."
            )
        self._issues.add("outside_path", f"{location}: read {paths[0]}, not {inside}")


def _is_descendant(directory: Parts) -> bool:
    """Return whether a listed directory is relative, with no drive letter and no `..`."""
    return ".." not in directory and not PureWindowsPath(*directory[:1]).anchor


def _split_reference(reference: str) -> Parts:
    """Return the components of a Windows or POSIX path. That of `.` is one empty name."""
    if _BARE_NAME.fullmatch(reference):  # pathlib is ten times as slow
        return (reference,)
    return PurePosixPath(reference.strip().strip('"').replace("\\", "/")).parts or ("",)
