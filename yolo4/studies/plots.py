"""The plots of an ablation report. AP is in percentage points, as in papers."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from yolo4.reports.html_report import GRAY, GREEN, RED, truncate_label
from yolo4.studies.analysis import AblationResult, Effect
from yolo4.studies.designs import Variant
from yolo4.studies.statistics import HELPS, HURTS, NOT_SIGNIFICANT
from yolo4.studies.study import AblationStudy

MAX_PLOTTED_VARIANTS = 20  # the number of distinguishable colors
_VERDICT_COLORS = {HELPS: GREEN, HURTS: RED, NOT_SIGNIFICANT: GRAY}


def plot_effects(effects: list[Effect]) -> Figure:
    """Draw a forest plot of each effect on AP, with its confidence interval."""
    figure = Figure((8, 1 + 0.32 * len(effects)))
    axes = figure.subplots()
    for row, effect in enumerate(effects):
        estimate = effect.changes["AP"]
        color = _VERDICT_COLORS[effect.verdict]
        face_color = "white" if effect.verdict == NOT_SIGNIFICANT else color
        axes.plot(100 * np.array(estimate.interval), [row, row], color=color, linewidth=2)
        axes.plot(100 * estimate.change, row, "o", color=color, markerfacecolor=face_color)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(effects)), [truncate_label(effect.name) for effect in effects])
    axes.set(ylim=(len(effects) - 0.5, -0.5))
    axes.set_xlabel("Change in AP, in points, with its 95% interval. Hollow: not significant")
    axes.grid(False, axis="y")
    return figure


def plot_learning_curves(study: AblationStudy, ablation: AblationResult) -> Figure:
    """Plot validation AP by epoch, with one line per run and one color per variant."""
    figure = Figure((10, 4.5))
    axes = figure.subplots()
    colors = _assign_colors(study, ablation)
    lines = {}
    for run in ablation.runs:
        if run.variant in colors and run.result.curve:
            epochs, scores = np.array(run.result.curve).T
            (lines[run.variant],) = axes.plot(
                epochs, 100 * scores, ".-", color=colors[run.variant], linewidth=0.9, alpha=0.8
            )
    axes.set(xlabel="Epoch", ylabel="Validation AP of each run", xlim=(0, None))
    _add_legend(figure, study, lines)
    return figure


def plot_costs(study: AblationStudy, ablation: AblationResult) -> Figure:
    """Plot each variant's AP against its training time, and against its latency."""
    figure = Figure((10, 4.5))
    colors = _assign_colors(study, ablation)
    markers = {}
    labels = {"seconds": "Training time, s", "latency_ms": "Latency, ms"}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (metric, label) in zip(panels, labels.items(), strict=True):
        for variant, color in colors.items():
            cost = ablation.mean(variant, metric)
            scores = 100 * np.array(ablation.get_values(variant, "AP"))
            axes.plot([cost, cost], [scores.min(), scores.max()], color=color, linewidth=1)
            (markers[variant],) = axes.plot(cost, scores.mean(), "o", color=color)
        axes.set(xlabel=label, xlim=(0, 1.05 * axes.get_xlim()[1]))
    panels[0].set_ylabel("AP: mean and range over seeds")
    _add_legend(figure, study, markers)
    return figure


def _assign_colors(study: AblationStudy, ablation: AblationResult) -> dict[Variant, tuple]:
    """Return colors for the reference, which is black, and for the variants with the highest AP."""
    reference = study.design.reference
    scored = [variant for variant in study.design.variants if ablation.get_values(variant, "AP")]
    ranked = sorted(scored, key=lambda v: (v != reference, -ablation.mean(v, "AP")))
    plotted = set(ranked[:MAX_PLOTTED_VARIANTS])
    colors: dict[Variant, tuple] = {reference: (0, 0, 0)} if reference in scored else {}
    palette = matplotlib.colormaps["tab20"]
    others = [variant for variant in scored if variant in plotted and variant != reference]
    for index, variant in enumerate(others):
        # tab20 alternates the dark and light shades of ten hues. The dark ones are used first.
        shade, hue = divmod(index, 10)
        colors[variant] = palette(2 * hue + shade % 2)
    return colors


def _add_legend(figure: Figure, study: AblationStudy, handles: dict[Variant, Line2D]) -> None:
    if handles:
        # Matplotlib hides a label that starts with an underscore, so each starts with a space.
        labels = [" " + truncate_label(study.describe_variant(variant)) for variant in handles]
        figure.legend(handles.values(), labels, loc="outside right upper", fontsize=9)
