"""Prints an ablation study's results, and writes them as HTML, Markdown, LaTeX and CSV."""

import math
from statistics import stdev
from typing import Any, NamedTuple

from yolo4.config.loading import dump_config
from yolo4.config.schema import Config
from yolo4.file_io import write_atomically
from yolo4.log import log_info
from yolo4.reports.html_report import render_svg, use_plot_style, write_html_report
from yolo4.reports.tables import CHECK_MARK, Table, escape_markdown
from yolo4.studies.analysis import (
    ACCURACY_METRICS,
    ALL_METRICS,
    COST_METRICS,
    AblationResult,
    Effect,
)
from yolo4.studies.plots import plot_costs, plot_effects, plot_learning_curves
from yolo4.studies.result_store import BEST_CONFIG_FILE
from yolo4.studies.statistics import MAX_ADDITIONAL_SEEDS, EffectEstimate
from yolo4.studies.study import AblationStudy


class _MetricFormat(NamedTuple):
    heading: str
    unit: float  # values are divided by this
    decimals: int


_METRIC_FORMATS = {key: _MetricFormat(key.replace("_", " "), 0.01, 1) for key in ACCURACY_METRICS}
_METRIC_FORMATS |= {
    "seconds": _MetricFormat("training, s", 1, 1),
    "parameters": _MetricFormat("parameters, M", 1e6, 2),
    "gflops": _MetricFormat("GFLOPs", 1, 2),
    "latency_ms": _MetricFormat("latency, ms", 1, 1),
}


class _Report(NamedTuple):
    """The text and tables that the output formats share."""

    title: str
    setup: str
    recommendation: str
    caveats: list[str]
    effects: Table
    details: Table
    variants: Table
    failures: Table


def write_reports(
    study: AblationStudy, ablation: AblationResult, reference_config: Config, val_image_count: int
) -> None:
    """Write the reports and best.yaml into the study directory, and print a summary."""
    report = _Report(
        title=f"Ablation: {study.name}",
        setup=_describe_setup(study, ablation, reference_config, val_image_count),
        recommendation=_describe_best_variant(study, ablation),
        caveats=_list_caveats(study, ablation),
        effects=_build_effect_table(ablation.effects),
        details=_build_detail_table(ablation.effects),
        variants=_build_variant_table(study, ablation),
        failures=_build_failure_table(study, ablation),
    )
    html_path = ablation.folder / "report.html"
    with use_plot_style():
        forest_plot = plot_effects(ablation.effects)
        files = {
            "effects.csv": _build_effect_csv_table(ablation.effects).to_csv(),
            "runs.csv": _build_run_csv_table(study, ablation).to_csv(),
            "report.md": _render_markdown(report).encode(),
            "report.tex": _render_latex(report).encode(),
            "forest.svg": render_svg(forest_plot),
        }
        for name, content in files.items():
            write_atomically(ablation.folder / name, content)
        write_html_report(
            html_path,
            "study.html",
            **report._asdict(),
            forest_plot=forest_plot,
            curve_plot=plot_learning_curves(study, ablation),
            cost_plot=plot_costs(study, ablation),
        )
    if ablation.best_variant:
        best_config = study.build_config(ablation.best_variant.variant)
        config_text = f"# {report.recommendation}\n{dump_config(best_config, changes_only=True)}"
        write_atomically(ablation.folder / BEST_CONFIG_FILE, config_text.encode())

    paragraphs = [f"\n{report.setup}", report.effects.to_text()]
    if study.published_metrics:
        paragraphs.append(report.variants.to_text())
    if report.failures.rows:
        paragraphs.append(report.failures.to_text())
    paragraphs.append("\n".join(report.caveats))
    log_info("\n\n".join(paragraphs))
    log_info(f"\n{report.recommendation}\nFull report: {html_path}")


def _render_markdown(report: _Report) -> str:
    tables = [report.effects, report.details, report.variants]
    if report.failures.rows:
        tables.append(report.failures)
    paragraphs = [
        f"# {escape_markdown(report.title)}",
        escape_markdown(report.setup),
        "![Forest plot](forest.svg)",
        *(table.to_markdown() for table in tables),
        *map(escape_markdown, report.caveats),
        escape_markdown(report.recommendation),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _render_latex(report: _Report) -> str:
    return (
        "% Needs the booktabs and amssymb packages.\n"
        f"{report.variants.to_latex()}\n\n{report.effects.to_latex()}\n"
    )


def _describe_setup(
    study: AblationStudy, ablation: AblationResult, config: Config, val_image_count: int
) -> str:
    limits = []
    if config.train.epochs != "auto":
        limits.append(f"{config.train.epochs} epochs")
    if config.train.minutes:
        limits.append(f"{config.train.minutes:g} minute(s)")
    width, height = config.data.input_size
    reference = study.design.reference
    reference_name = study.describe_variant(reference)
    if study.design_name == "leave_one_out":
        reference_name = "all factors"
    reference_ap = _format_metric("AP", ablation.mean(reference, "AP"))
    return (
        f"{study.design_name.replace('_', ' ').capitalize()}, {len(study.seeds)} seed(s), "
        f"{' or '.join(limits) or 'the default length'} at {width}x{height}. Values are AP points "
        f"of the final weights on {val_image_count} validation images. "
        f"The reference ({reference_name}) scores {reference_ap}."
    )


def _list_caveats(study: AblationStudy, ablation: AblationResult) -> list[str]:
    if len(study.seeds) == 1:
        caveats = ["One seed gives no variance estimate, so there is no verdict. Add seeds=5."]
    else:
        caveats = [
            "Each 95% interval covers the variance between seeds, not the sampling of images. "
            f"Verdicts are corrected for {len(ablation.effects)} comparison(s), so an interval "
            "that excludes 0 is not always significant."
        ]
    if study.design_name == "screening":
        caveats.append("Screening confounds interactions between factors with other main effects.")
    if any(not run.score for run in ablation.runs):
        caveats.append("Runs without a score are excluded, which favors a variant that can fail.")
    hardware_names = sorted({run.result.hardware for run in ablation.runs if run.score})
    if len(hardware_names) > 1:
        caveats.append(
            f"The runs used different hardware ({'; '.join(hardware_names)}). Their times are not "
            "comparable, and neither is their AP under a time limit."
        )
    if any(study.published_metrics.values()):
        caveats.append("Published metrics are for the paper's data, training length and code.")
    return caveats


def _describe_best_variant(study: AblationStudy, ablation: AblationResult) -> str:
    best = ablation.best_variant
    if not best:
        return "Every variant has a run without a score, so none is recommended."
    if best.is_tested:
        caveat = "Selection bias inflates its score slightly"
    else:
        caveat = "UNTESTED: no run had this combination"
    return (
        "Best variant, including effects that are not significant: "
        f"{study.describe_variant(best.variant)}. {caveat}. Its config is {BEST_CONFIG_FILE}."
    )


def _build_effect_table(effects: list[Effect]) -> Table:
    header = ["factor", "AP", "95% interval", "verdict", "more seeds", *_get_headings(COST_METRICS)]
    rows = [
        [
            effect.name,
            _format_metric("AP", effect.changes["AP"].change, sign="+"),
            _format_interval(effect.changes["AP"]),
            effect.verdict,
            _format_additional_seeds(effect),
            *(_format_metric(key, effect.changes[key].change, sign="+") for key in COST_METRICS),
        ]
        for effect in effects
    ]
    return Table(header, rows, text_columns=(0, 3))


def _build_detail_table(effects: list[Effect]) -> Table:
    """Tabulate the effects on AP by IoU threshold and by object size."""

    def format_cell(key: str, estimate: EffectEstimate) -> str:
        text = _format_metric(key, estimate.change, sign="+")
        return f"{text} ({_format_interval(estimate)})" if estimate.seeds > 1 else text

    keys = tuple(key for key in ACCURACY_METRICS if key != "AP")
    rows = [
        [effect.name, *(format_cell(key, effect.changes[key]) for key in keys)]
        for effect in effects
    ]
    return Table(["factor", *_get_headings(keys)], rows)


def _build_variant_table(study: AblationStudy, ablation: AblationResult) -> Table:
    """Tabulate each variant's mean metrics, with a check mark column per factor as in the paper."""
    published_keys = dict.fromkeys(key for row in study.published_metrics.values() for key in row)
    keys = ("AP50", "AP75", *COST_METRICS)
    rows = []
    for variant in study.design.variants:
        scores = ablation.get_values(variant, "AP")
        ap_text = _format_metric("AP", ablation.mean(variant, "AP"))
        if len(scores) > 1:
            ap_text += f" ± {_format_metric('AP', stdev(scores))}"
        published = study.published_metrics.get(variant, {})
        rows.append(
            [
                *(CHECK_MARK if factor in variant else "" for factor in study.factors),
                len(scores),
                ap_text,
                *(_format_metric(key, ablation.mean(variant, key)) for key in keys),
                *(published.get(key, "-") for key in published_keys),
            ]
        )
    header = [*study.factors, "runs", "AP ± sd", *_get_headings(keys)]
    header += [f"published {key}" for key in published_keys]
    return Table(header, rows, text_columns=())


def _build_failure_table(study: AblationStudy, ablation: AblationResult) -> Table:
    rows = [
        [study.describe_variant(run.variant), run.seed, run.status, run.result.message]
        for run in ablation.runs
        if not run.score
    ]
    return Table(["variant", "seed", "status", "cause"], rows, text_columns=(0, 2, 3))


def _build_effect_csv_table(effects: list[Effect]) -> Table:
    """Tabulate the unrounded effects, with AP as a fraction."""
    columns = [f"{key}{suffix}" for key in ALL_METRICS for suffix in ("", "_low", "_high")]
    rows = []
    for effect in effects:
        row: list[Any] = [
            effect.name,
            effect.verdict,
            effect.changes["AP"].seeds,
            effect.more_seeds,
        ]
        for estimate in effect.changes.values():
            row += map(float, (estimate.change, *estimate.interval))
        rows.append(row)
    return Table(["factor", "verdict", "seeds", "more_seeds", *columns], rows)


def _build_run_csv_table(study: AblationStudy, ablation: AblationResult) -> Table:
    rows = [
        [
            study.describe_variant(run.variant),
            run.seed,
            run.status,
            *(run.metrics.get(key, math.nan) for key in ALL_METRICS),
            run.directory.relative_to(ablation.folder).as_posix(),
        ]
        for run in ablation.runs
    ]
    return Table(["variant", "seed", "status", *ALL_METRICS, "run"], rows)


def _get_headings(keys: tuple[str, ...]) -> list[str]:
    return [_METRIC_FORMATS[key].heading for key in keys]


def _format_metric(key: str, value: float, sign: str = "") -> str:
    if math.isnan(value):
        return "-"
    if value == 0:
        return "0"
    metric_format = _METRIC_FORMATS[key]
    return f"{value / metric_format.unit:{sign}.{metric_format.decimals}f}"


def _format_interval(estimate: EffectEstimate) -> str:
    if estimate.seeds < 2:
        return "-"
    return " to ".join(_format_metric("AP", bound, sign="+") for bound in estimate.interval)


def _format_additional_seeds(effect: Effect) -> str:
    estimate = effect.changes["AP"]
    if estimate.seeds > 1 and estimate.change == estimate.std == 0:
        return "no change"
    if math.isinf(effect.more_seeds):
        return f"over {MAX_ADDITIONAL_SEEDS}"
    return f"{effect.more_seeds:.0f}" if effect.more_seeds > 0 else ""
