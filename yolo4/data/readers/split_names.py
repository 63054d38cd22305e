"""Infers splits from the names of directories, files and keys."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from yolo4.data.issues import IssueCollector
from yolo4.errors import UserError

_GENERIC = (
    "(?:data|sets?|splits?|images?|imgs?|photos?|frames?|labels?|annotations?|instances"
    "|coco|voc|yolo|obj|mini|dev|v)"
)
_GENERIC_WORD = re.compile(f"{_GENERIC}+")
_SPLIT_PATTERN = "(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?))"
_SPLIT_WORD = re.compile(f"{_GENERIC}*{_SPLIT_PATTERN}{_GENERIC}*")


class SplitName(NamedTuple):
    """A name with a split word in it. `test_tube` has the suffix `tube`; `TestData` has none."""

    split: str
    word: str
    prefix: tuple[str, ...]  # the non-generic words before the split word
    suffix: tuple[str, ...]

    @property
    def is_exact(self) -> bool:
        return not (self.prefix or self.suffix)


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> SplitName | None:
    """Return the first split word of `name` with the words around it, or None."""
    tokens = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = tuple(token for token in tokens if not _GENERIC_WORD.fullmatch(token))
    for index, word in enumerate(words):
        if (match := _SPLIT_WORD.fullmatch(word)) and match.lastgroup:
            return SplitName(match.lastgroup, word, words[:index], words[index + 1 :])
    return None


def find_split_word(name: str) -> str | None:
    """Return the split that any word of `name` refers to, as in `pets_valid`."""
    parsed = parse_split_name(name)
    return parsed.split if parsed else None


def find_exact_split(name: str) -> str | None:
    """Return the split of a name that has no other meaning, such as `val2017` or `ValData`."""
    parsed = parse_split_name(name)
    return parsed.split if parsed and parsed.is_exact else None


def is_standard_split_name(name: str) -> bool:
    """Return whether `name` is a split word and at most a number. `test_data` may be a root."""
    return bool(re.fullmatch(rf"{_SPLIT_PATTERN}\d*", name.lower()))


def select_split_names(names: Iterable[str]) -> dict[str, str]:
    """Return one of `names` for each split: the shortest, so `val` has priority over `minival`."""
    selected: dict[str, str] = {}
    for name in names:
        if split := find_exact_split(name):
            selected[split] = min(selected.get(split, name), name, key=len)
    return selected


def infer_splits(
    paths: Iterable[Path], root: Path, issues: IssueCollector
) -> dict[Path, str | None]:
    """Return the split of each path below `root`, or None if no component of it names one.

    The outermost component whose siblings name two or more splits decides, or else the outermost
    that names any split. A class directory called `train` therefore moves no image, whether it is
    above or below the split directories.

    Raises:
        UserError: If a name may be either a split or a class, such as `test_tube` beside `train`.
    """
    components = {path: path.relative_to(root).parts for path in paths}
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in components.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    levels = {parent: _classify_siblings(names) for parent, names in children.items()}
    level_splits = {parent: set(level.values()) for parent, level in levels.items()}
    undecided: dict[Path, bool] = {}  # whether each name with a split word is ambiguous

    def infer_split(parts: tuple[str, ...]) -> str | None:
        candidates = [
            (split, level_splits[parts[:depth]])
            for depth, name in enumerate(parts)
            if (split := levels[parts[:depth]].get(name))
        ]
        if not candidates:
            for depth, name in enumerate(parts):
                if find_split_word(name) in ("val", "test"):
                    siblings = children[parts[:depth]]
                    is_ambiguous = len(siblings) > 1 and all(map(find_split_word, siblings))
                    undecided[root.joinpath(*parts[: depth + 1])] = is_ambiguous
            return None
        split, sibling_splits = max(candidates, key=lambda candidate: len(candidate[1]) > 1)
        # train/{train,val} beside test/: the training data is subdivided.
        if split == "train" and "val" not in sibling_splits and candidates[-1][0] == "val":
            return "val"
        return split

    splits = {path: infer_split(parts) for path, parts in components.items()}
    for path, is_ambiguous in undecided.items():
        if is_ambiguous:
            raise UserError(
                f"{path}: the name is ambiguous. Rename it to {find_split_word(path.name)} if it "
                "is that split, or move it into a directory named train."
            )
    issues.add("split_word", *undecided)
    return splits


def group_by_split(files: list[Path], root: Path, issues: IssueCollector) -> dict[str, list[Path]]:
    """Group `files` by the split of their directory, which defaults to train."""
    keys = [file.parts[:-1] for file in files]  # file.parent is several times slower
    directories = {key: Path(*key) for key in dict.fromkeys(keys)}
    splits = infer_splits(directories.values(), root, issues)
    groups: dict[str, list[Path]] = {}
    for file, key in zip(files, keys, strict=True):
        groups.setdefault(splits[directories[key]] or "train", []).append(file)
    return groups


def _classify_siblings(names: set[str]) -> dict[str, str]:
    """Return the split of each name that is one. An inexact name needs evidence from the others."""
    parsed = {name: result for name in names if (result := parse_split_name(name))}
    if "invalid" in map(str.lower, names):  # `valid` is then a class
        parsed = {name: result for name, result in parsed.items() if result.word != "valid"}
    exact_splits = {result.split for result in parsed.values() if result.is_exact}
    splits_by_pattern = defaultdict(set)
    for result in parsed.values():
        splits_by_pattern[result.prefix, result.suffix].add(result.split)
    all_have_split_word = len(parsed) == len(names)
    return {
        name: result.split
        for name, result in parsed.items()
        if result.is_exact
        or result.word in ("val", "validation")  # unlike `test` or `valid`, not in class names
        or len(exact_splits) > 1
        or len(splits_by_pattern[result.prefix, result.suffix]) > 1
        or (all_have_split_word and not result.suffix)
    }
