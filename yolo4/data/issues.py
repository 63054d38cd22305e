"""The kinds of data set issues, with their severities and remedies, and their collector."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

MAX_EXAMPLES = 20  # of each kind
Severity = Literal["error", "warning", "note"]  # an error stops training; a warning is printed

# Severity, description and remedy. The keys are values of `yolo4 check --json`.
ISSUE_KINDS: dict[str, tuple[Severity, str, str]] = {
    "unreadable": ("error", "data that cannot be read", "Fix that, and check again."),
    "bad_label": ("error", "label(s) that cannot be read", "Correct them, or export them again."),
    "bad_image": (
        "error",
        "image(s) that are missing, corrupt, or not of the size that their labels record",
        "Replace them, or remove them with their labels.",
    ),
    "no_objects": (
        "error",
        "split(s) to train on with no labeled object",
        "Put X.txt or X.xml beside X.jpg, or in a `labels` directory that mirrors `images`.",
    ),
    "unscorable": (
        "warning",
        "split(s) without objects, whose AP is undefined (-1)",
        "Label them, or remove the split.",
    ),
    "shared_image": (
        "warning",
        "image(s) that are in two splits",
        "Keep each in one split. A model is not scored on an image that it trained on.",
    ),
    "duplicate_image": (
        "warning",
        "image(s) that are copies of another, and stay with it in the automatic split",
        "Delete the copies, unless those images should have more weight.",
    ),
    "outside_path": (
        "warning",
        "path(s) outside the data set's directory, which has a file of the same name",
        "If you meant the one inside, write the path relative to the data set config.",
    ),
    "stray_label": (
        "warning",
        "label file(s) that belong to no image",
        "Give each the name of its image, or delete it.",
    ),
    "shared_label": (
        "warning",
        "label file(s) used for two images",
        "Give each image a name and a label file of its own.",
    ),
    "unused_labels": (
        "warning",
        "label file(s) that are not read",
        "Use one label format and one file for each image, and list every image in a split.",
    ),
    "unused_subset": (
        "warning",
        "subset key(s) in the data set config that are not read",
        "List each under train, val or test, as in `train: [day.txt, night.txt]`.",
    ),
    "split_word": (
        "warning",
        "name(s) that contain a split word and are read as training data",
        "If it is a split, name it val or test. If not, move it into a directory named train.",
    ),
    "class_count": (
        "warning",
        "class count(s) that differ from the number of names",
        "Correct the count or the .names file. The names are used.",
    ),
    "unsupported_image": (
        "warning",
        "image(s) in a file format that is not read",
        "Convert them to JPEG or PNG.",
    ),
    "multi_frame_image": (
        "warning",
        "image(s) with several pages or frames, of which only the first is read",
        "Save each labeled page as an image of its own.",
    ),
    "unlabeled": (
        "warning",
        "image(s) with no label file, which count as background",
        "If they have objects, label them. An empty label file marks a background image.",
    ),
    "empty_box": (
        "warning",
        "box(es) dropped, with no area inside their image",
        "Label them again if they are objects.",
    ),
    "repeated_box": ("warning", "box(es) dropped as exact duplicates", "None: each counts once."),
    "far_box": (
        "warning",
        "box(es) that are mostly outside their image",
        "Check the box format: YOLO gives the center and the size, COCO the corner and the size.",
    ),
    "untrained_class": (
        "warning",
        "class(es) with no object to train on",
        "Add some. If it is the first class, check that the labels count from 0.",
    ),
    "dense_image": (
        "warning",
        "image(s) with over 100 objects of a class, where COCO's AP counts only 100 detections",
        "Read AP_all, which counts them all. To predict, raise nms.max_detections.",
    ),
    "tiny_box": (
        "warning",
        "box(es) with a side under 4 pixels at the training size",
        "Raise data.size, or cut the images into tiles.",
    ),
    "blank_image": (
        "warning",
        "image(s) with objects and almost no contrast",
        "If they store 10 or 12 bits in 16, rescale them to the full range.",
    ),
    "triangles": (
        "warning",
        "label row(s) read as triangles, which could be boxes with two more values",
        "If they are boxes, keep the first five values of each row.",
    ),
    "clipped_box": ("note", "box(es) clipped to their image", "None, if it is by a few pixels."),
    "unscored_class": ("note", "class(es) absent from val, and so from AP", "Add some to val."),
    "unused_image": (
        "note",
        "image(s) that no split lists, or in a directory without any labels",
        "If they should be used, list them, or put them with the others.",
    ),
    "unused_file": (
        "note",
        "file(s) of another label format or of metadata, which are not read",
        "To read one, pass it as --data, or remove the labels of the other format.",
    ),
    "unused_key": ("note", "key(s) in the data set config with no effect", "Check the spelling."),
    "object_part": (
        "note",
        "part(s) of VOC objects, which are not read",
        "To train on one, make it an <object>.",
    ),
    "no_test": ("note", "test split whose path does not exist", "Correct its path, if any."),
    "no_validation": (
        "note",
        "missing split(s), which training makes by dividing the images",
        "Provide train and val splits, if some images are near-duplicates.",
    ),
}


@dataclass
class DatasetIssue:
    """All occurrences of one kind of issue. The field names are keys of `yolo4 check --json`."""

    kind: str
    severity: Severity
    what: str  # the description, which follows `count`
    remedy: str
    count: int = 0
    examples: list[str] = field(default_factory=list)  # each names a file, a location and a cause

    def __str__(self) -> str:
        prefix = "Example: " if self.count > 1 else ""
        return f"{self.count:,} {self.what}. {prefix}{self.examples[0]}"


class IssueCollector(dict[str, DatasetIssue]):
    """Issues by kind. Readers add to it and continue, so that one check reports all of them."""

    def __init__(self) -> None:
        self._by_split: dict[str, IssueCollector] = {}

    def for_split(self, split: str) -> "IssueCollector":
        """Return the collector of `split`, which is separate until `include` merges it.

        An error in a split that a command does not use therefore does not stop that command.
        """
        return self._by_split.setdefault(split, IssueCollector())

    def contains_in_any_split(self, kind: str) -> bool:
        """Return whether `kind` has occurred, even in a split that has not been merged."""
        return any(kind in issues for issues in (self, *self._by_split.values()))

    def merge_splits(self, splits: Iterable[str]) -> None:
        """Merge the issues of `splits` into this collector."""
        for split in splits:
            for kind, issue in self.for_split(split).items():
                self.add(kind, *issue.examples, count=issue.count)

    def add(self, kind: str, *examples: object, count: int | None = None) -> None:
        """Record `count` occurrences of `kind`, by default one per example. No example: no-op."""
        if examples:
            issue = self.setdefault(kind, DatasetIssue(kind, *ISSUE_KINDS[kind]))
            issue.count += len(examples) if count is None else count
            issue.examples += map(str, examples[: MAX_EXAMPLES - len(issue.examples)])

    def filter_by_severity(self, *severities: Severity) -> list[DatasetIssue]:
        """Return the issues that have one of `severities`, or all issues, most severe first."""
        issues = [self[kind] for kind in ISSUE_KINDS if kind in self]
        return [issue for issue in issues if not severities or issue.severity in severities]
