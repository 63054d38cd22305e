"""The HTML report of `yolo4 eval`."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from yolo4.evaluation.coco import Metrics
from yolo4.evaluation.error_analysis import ERROR_KEYS, MatchResult, MatchType
from yolo4.reports.html_report import truncate_label, use_plot_style, write_html_report
from yolo4.reports.overlays import AnnotatedImage, BoxOverlay, annotate_image
from yolo4.reports.tables import Table, build_summary_table, describe_best_threshold

MAX_LABELED_CURVES = 10
MAX_CURVE_POINTS = 300
MAX_CONFUSION_CLASSES = 25
MAX_ERROR_IMAGES = 9
MAX_LABEL_LENGTH = 24
TRUE_POSITIVE_COLOR = "#3ddc84"
FALSE_POSITIVE_COLOR = "#ff5c4d"
FALSE_NEGATIVE_COLOR = "#ffd633"
UNLABELED_CURVE_COLOR = "#d5d9de"
_ERROR_DESCRIPTIONS = {
    "class": "classification: on an object of another class",
    "place": "localization: IoU with an object from 0.1 to 0.5",
    "duplicate": "on an object that is already detected",
    "background": "on no object",
    "miss": "an object without a nearby detection",
}


def write_evaluation_report(
    path: Path, subtitle: str, metrics: Metrics, matches: MatchResult, classes: list[str]
) -> None:
    """Write the HTML report to `path`. `metrics` and `matches` come from `analyze_errors`."""
    threshold = metrics["best_f1"]["score"]
    error_rows = [
        [key, _ERROR_DESCRIPTIONS[key], f"{delta_ap:+.3f}"]
        for key, delta_ap in metrics["errors"].items()
    ]
    headline_keys = [key for key in ("AP", "AP50", "AP75", "AP_all") if key in metrics]
    with use_plot_style():
        write_html_report(
            path,
            "evaluation.html",
            title="Evaluation",
            subtitle=subtitle,
            headline=", ".join(f"{key} {metrics[key]:.3f}" for key in headline_keys) + ".",
            best_threshold=describe_best_threshold(metrics),
            class_table=build_summary_table(metrics),
            error_table=Table(["error", "meaning", "AP50_voc if fixed"], error_rows, (0, 1)),
            curve_plot=_plot_curves(matches, classes, threshold),
            confusion_plot=_plot_confusion(matches.compute_confusion_matrix(threshold), classes),
            error_images=_annotate_worst_images(matches, classes, threshold),
        )


def _plot_curves(matches: MatchResult, classes: list[str], threshold: float) -> Figure:
    figure = Figure((11, 4))
    left_axes, right_axes = figure.subplots(1, 2)
    _plot_precision_recall(left_axes, matches, classes)
    _plot_threshold_sweep(right_axes, matches, threshold)
    return figure


def _plot_precision_recall(axes: Axes, matches: MatchResult, classes: list[str]) -> None:
    """Plot a curve for each class. The legend lists those with the lowest AP."""
    labels = np.flatnonzero(matches.object_counts).tolist()
    curves = {label: matches.compute_curve(label) for label in labels}
    legend_labels = sorted(curves, key=lambda label: curves[label].ap)[:MAX_LABELED_CURVES]
    palette = colormaps["tab10"]
    lines = {}
    for label, curve in curves.items():
        is_labeled = label in legend_labels
        color = palette(legend_labels.index(label)) if is_labeled else UNLABELED_CURVE_COLOR
        zorder = 3 if is_labeled else 2
        indices = _subsample_indices(len(curve.scores))
        (lines[label],) = axes.plot(
            curve.recall[indices], curve.envelope[indices], color=color, zorder=zorder
        )
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.legend(
        [lines[label] for label in legend_labels],
        [
            f" {truncate_label(classes[label], MAX_LABEL_LENGTH)}  {curves[label].ap:.2f}"
            for label in legend_labels
        ],
        title="Lowest AP" if len(curves) > MAX_LABELED_CURVES else None,
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def _plot_threshold_sweep(axes: Axes, matches: MatchResult, threshold: float) -> None:
    curve = matches.compute_curve()
    indices = _subsample_indices(len(curve.scores))
    series = {"F1": curve.f1, "precision": curve.precision, "recall": curve.recall}
    for name, values in series.items():
        axes.plot(curve.scores[indices], values[indices], label=name)
    axes.axvline(threshold, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlabel="Confidence threshold, over all classes", xlim=(0, 1), ylim=(0, 1.02))
    axes.legend()


def _subsample_indices(count: int) -> np.ndarray:
    """Return log-spaced indices below `count`, since a curve changes fastest at its start."""
    positions = np.geomspace(1, max(count, 1), MAX_CURVE_POINTS).round().astype(int)
    return np.unique(positions - 1)[:count]


def _plot_confusion(matrix: np.ndarray, classes: list[str]) -> Figure:
    """Plot the classes with the most errors. The last row and column are the background."""
    correct_counts = matrix.diagonal()[:-1]
    error_counts = (matrix.sum(0) + matrix.sum(1))[:-1] - 2 * correct_counts
    present_labels = np.flatnonzero(error_counts + correct_counts)
    ranked_labels = present_labels[np.argsort(-error_counts[present_labels], kind="stable")]
    indices = [*sorted(ranked_labels[:MAX_CONFUSION_CLASSES]), len(classes)]
    cells = np.ix_(indices, indices)
    fractions = (matrix / matrix.sum(1, keepdims=True).clip(1))[cells]

    side = 2.4 + 0.36 * len(indices)
    figure = Figure((side + 0.6, side))
    axes = figure.subplots()
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(matrix[cells]):
        if count:
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, count, color=color, ha="center", va="center", size=8)
    all_names = [*classes, "(background)"]
    names = [truncate_label(all_names[index], MAX_LABEL_LENGTH) for index in indices]
    centers = np.arange(len(indices)) + 0.5
    axes.set_xticks(centers, names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(centers, names)
    x_label = "Predicted"
    if len(present_labels) > MAX_CONFUSION_CLASSES:
        x_label += f", for the {MAX_CONFUSION_CLASSES} classes with the most errors"
    axes.set(xlabel=x_label, ylabel="Ground truth", ylim=(len(indices), 0))
    axes.grid(False)
    return figure


def _annotate_worst_images(
    matches: MatchResult, classes: list[str], threshold: float
) -> list[AnnotatedImage]:
    """Return the images with the most false positives and false negatives."""
    split = matches.split
    fp_mask, fn_mask = matches.get_fp_fn_masks(threshold)
    fp_counts = np.bincount(matches.image_indices[fp_mask], minlength=len(split))
    fn_counts = np.bincount(split.image_indices[fn_mask], minlength=len(split))
    error_counts = fp_counts + fn_counts
    annotated_images = []
    for index in np.argsort(-error_counts, kind="stable")[:MAX_ERROR_IMAGES]:
        if not error_counts[index]:
            break
        overlays = [
            BoxOverlay(
                split.boxes[row], FALSE_NEGATIVE_COLOR, classes[split.labels[row]], dashed=True
            )
            for row in np.flatnonzero(fn_mask & (split.image_indices == index))
        ]
        for row in np.flatnonzero((matches.image_indices == index) & (matches.scores > threshold)):
            match_type = MatchType(matches.match_types[row])
            if fp_mask[row]:
                caption = f"{classes[matches.labels[row]]}: {ERROR_KEYS[match_type]}"
                overlays.append(BoxOverlay(matches.boxes[row], FALSE_POSITIVE_COLOR, caption))
            elif match_type == MatchType.TRUE_POSITIVE:  # drawn first, below the errors
                overlays.insert(0, BoxOverlay(matches.boxes[row], TRUE_POSITIVE_COLOR))
        image = split.images[index]
        caption = (
            f"{image.file_name}: {fp_counts[index]} false positive(s), "
            f"{fn_counts[index]} false negative(s)"
        )
        annotated_images.append(annotate_image(image, overlays, caption))
    return annotated_images
