"""The report of `yolo4 check`: a data set's statistics and issues."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from yolo4.config.schema import Config
from yolo4.data.anchors import fit_anchors
from yolo4.data.dataset import DatasetSplit, DetectionDataset
from yolo4.data.issues import IssueCollector
from yolo4.data.load import load_dataset_collecting_issues
from yolo4.data.readers.paths import SPLITS
from yolo4.data.validation import (
    check_images,
    check_labels,
    compute_box_sizes,
    count_boxes_per_class,
)
from yolo4.errors import UserError
from yolo4.file_io import StrPath
from yolo4.reports.html_report import GRAY, RED, use_plot_style, write_html_report
from yolo4.reports.overlays import AnnotatedImage, BoxOverlay, annotate_image
from yolo4.reports.tables import Table, replace_unprintable
from yolo4.visualization.drawing import get_class_color

SAMPLE_COUNTS = {"train": 6, "val": 3, "test": 3}  # images in the report, by split
MAX_PRINTED_EXAMPLES = 3  # per issue
MAX_PLOTTED_BOXES = 3000
MAX_ANCHOR_RATIO = 4  # between the sides of a box and of an anchor that covers it


class _SizeDistribution(NamedTuple):
    """Widths and heights in input pixels."""

    box_sizes: np.ndarray  # [N, 2], of the training boxes
    anchors: np.ndarray  # [A, 2]


@dataclass(frozen=True)
class DatasetReport:
    """The result of `yolo4.check`. `str()` gives the command's text output.

    Attributes:
        source: The path that was checked.
        dataset: The data set, or None if it could not be read.
        problems: The issues, by kind.
        config: The config that determines the input size and the anchors.
    """

    source: Path
    dataset: DetectionDataset | None
    problems: IssueCollector
    config: Config

    @property
    def usable(self) -> bool:
        """Whether the data set has no errors. It may have warnings."""
        return not self.problems.filter_by_severity("error")

    @property
    def summary(self) -> str:
        """A sentence on whether the data set is usable."""
        if not self.usable:
            return f"{self.source} cannot be used until its errors are fixed."
        if warning_count := len(self.problems.filter_by_severity("warning")):
            return f"{self.source} can be used, with {warning_count} warning(s)."
        return f"{self.source} can be used."

    def to_json(self) -> dict[str, Any]:
        """Return the output of `yolo4 check --json`."""
        splits = self.dataset.splits if self.dataset else {}
        return {
            "classes": self.dataset.classes if self.dataset else [],
            "splits": {
                name: {"images": len(split), "boxes": len(split.boxes)}
                for name, split in splits.items()
            },
            "problems": [
                asdict(issue) | {"message": str(issue)}
                for issue in self.problems.filter_by_severity()
            ],
        }

    def __str__(self) -> str:
        paragraphs = []
        if self.dataset:
            paragraphs.append(_build_count_table(self.dataset).to_text())
        if self._sizes:
            paragraphs.append(_describe_anchor_fit(self._sizes, self.config))
        for issue in self.problems.filter_by_severity():
            lines = [
                f"{issue.severity}: {issue.count:,} {issue.what}.",
                *map(replace_unprintable, issue.examples[:MAX_PRINTED_EXAMPLES]),
                f"Remedy: {issue.remedy}",
            ]
            paragraphs.append("\n    ".join(lines))
        return "\n\n".join([*paragraphs, self.summary])

    def write_html(self, path: Path) -> None:
        """Write the HTML report to `path`."""
        sizes = self._sizes
        with use_plot_style():
            write_html_report(
                path,
                "check.html",
                title=f"Data check: {self.source.absolute().name}",
                summary=self.summary,
                usable=self.usable,
                issues=self.problems.filter_by_severity(),
                count_table=_build_count_table(self.dataset) if self.dataset else None,
                anchor_fit=_describe_anchor_fit(sizes, self.config) if sizes else None,
                size_plot=_plot_sizes(sizes) if sizes else None,
                samples=_annotate_samples(self.dataset) if self.dataset else None,
            )

    @cached_property
    def _sizes(self) -> _SizeDistribution | None:
        split = next(iter(self.dataset.splits.values())) if self.dataset else None
        if split is None or split.crowd.all():
            return None
        model = self.config.model
        level_anchors: Sequence = model.head.anchors
        if isinstance(level_anchors, str):
            level_anchors = fit_anchors(split, self.config.data, model.level_count)
        anchors = np.reshape(level_anchors, (-1, 2))
        return _SizeDistribution(compute_box_sizes(split, self.config.data)[~split.crowd], anchors)


def check_data(source: StrPath, config: Config) -> DatasetReport:
    """Read every label and image of the data set at `source`. Errors are reported, not raised."""
    issues = IssueCollector()
    path = Path(source)
    try:
        dataset = load_dataset_collecting_issues(source, issues)
    except UserError as error:
        issues.add("unreadable", error)
        return DatasetReport(path, None, issues, config)
    check_labels(dataset, config.data, issues)
    issues.merge_splits(SPLITS)
    for split in dataset.splits.values():
        check_images(split, issues)
    missing_splits = [name for name in ("train", "val") if name not in dataset.splits]
    if len(missing_splits) == 2:
        issues.add("no_objects", f"{path} has only a test split")
    else:
        issues.add("no_validation", *missing_splits)
    return DatasetReport(path, dataset, issues, config)


def _build_count_table(dataset: DetectionDataset) -> Table:
    splits = dataset.splits.values()
    class_count = len(dataset.classes)
    counts_by_class = np.array([count_boxes_per_class(split, class_count) for split in splits]).T
    rows = [
        [name, *counts]
        for name, counts in zip(dataset.classes, counts_by_class.tolist(), strict=True)
    ]
    if any(split.crowd.any() for split in splits):
        rows.append(["(crowds, difficult)", *(int(split.crowd.sum()) for split in splits)])
    rows.append(["(all boxes)", *(len(split.boxes) for split in splits)])
    rows.append(["(images)", *map(len, splits)])
    empty_counts = [len(split) - len(np.unique(split.image_indices)) for split in splits]
    rows.append(["(images without boxes)", *empty_counts])
    return Table(["class", *dataset.splits], rows)


def _describe_anchor_fit(sizes: _SizeDistribution, config: Config) -> str:
    box_sizes, anchors = sizes
    box_areas = box_sizes.prod(1)
    intersections = np.minimum(box_sizes[:, None], anchors).prod(-1)
    best_ious = (intersections / (box_areas[:, None] + anchors.prod(1) - intersections)).max(1)
    log_ratios = np.abs(np.log(box_sizes[:, None] / anchors)).max(-1)
    is_covered = (log_ratios < np.log(MAX_ANCHOR_RATIO)).any(1)
    low, median, high = np.percentile(np.sqrt(box_areas), [5, 50, 95])
    width, height = config.data.input_size
    return (
        f"At {width}x{height}, the median box size is {median:.0f} pixels, and 90% are from "
        f"{low:.0f} to {high:.0f}. The best anchor has a mean IoU of {best_ious.mean():.2f}, and "
        f"{is_covered.mean():.1%} of boxes are within a factor of {MAX_ANCHOR_RATIO} of an anchor."
    )


def _plot_sizes(sizes: _SizeDistribution) -> Figure:
    figure = Figure((10, 3.8))
    scatter, histogram = figure.subplots(1, 2)
    sample = np.random.default_rng(0).permutation(sizes.box_sizes)[:MAX_PLOTTED_BOXES]
    scatter.plot(*sample.T, ".", c=GRAY, markersize=3, alpha=0.3, rasterized=True, label="boxes")
    scatter.plot(
        *sizes.anchors.T, "P", c=RED, markersize=8, markeredgecolor="white", label="anchors"
    )
    scatter.set(xlabel="Width, input pixels", ylabel="Height")
    scatter.legend()

    scales = np.sqrt(sizes.box_sizes.prod(1))
    bins = np.geomspace(scales.min() / 1.1, scales.max() * 1.1, 40)
    histogram.hist(scales, bins.tolist(), color=GRAY)
    histogram.set(xlabel="Square root of the area, input pixels", ylabel="Boxes")

    scatter.set_yscale("log", base=2)
    for axes in (scatter, histogram):
        axes.set_xscale("log", base=2)
    for axis in (scatter.xaxis, scatter.yaxis, histogram.xaxis):
        axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    return figure


def _annotate_samples(dataset: DetectionDataset) -> list[AnnotatedImage]:
    samples = []
    for name, split in dataset.splits.items():
        for index in _select_sample_images(split, len(dataset.classes))[: SAMPLE_COUNTS[name]]:
            image = split.images[index]
            mask = split.image_indices == index
            objects = zip(split.boxes[mask], split.labels[mask], split.crowd[mask], strict=True)
            overlays = [
                BoxOverlay(box, get_class_color(label), dataset.classes[label], dashed=is_crowd)
                for box, label, is_crowd in objects
            ]
            try:
                samples.append(annotate_image(image, overlays, f"{name}: {image.file_name}"))
            except UserError:  # already reported as an issue
                continue
    return samples


def _select_sample_images(split: DatasetSplit, class_count: int) -> list[int]:
    """Return image indices: one for each of the rarest classes, and then random ones."""
    rng = np.random.default_rng(0)
    max_count = max(SAMPLE_COUNTS.values())
    box_counts = count_boxes_per_class(split, class_count)
    labels = [label for label in box_counts.argsort(kind="stable") if box_counts[label]]
    indices = [
        rng.choice(split.image_indices[split.labels == label]) for label in labels[:max_count]
    ]
    indices.extend(rng.permutation(len(split))[:max_count])
    return list(dict.fromkeys(map(int, indices)))
