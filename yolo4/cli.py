"""The `yolo4` command."""

import gc
import json
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from yolo4 import api
from yolo4.allocator import set_malloc_thresholds
from yolo4.errors import UserError
from yolo4.file_io import RUNS_DIRECTORY, reserve_directory
from yolo4.reports.tables import format_metrics
from yolo4.version import VERSION

app = typer.Typer(
    help="Train, evaluate and run YOLOv4-style object detectors. Try: yolo4 train demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

GC_THRESHOLD = 100_000  # allocations; at 700, imports and label files trigger many full collections
OVERRIDE_PATTERN = re.compile(r"[\w.]+=")
DATA_HELP = "A data set's directory, config file or .zip file."
Model = Annotated[
    Path,
    typer.Argument(help="A run directory, or a .safetensors, .onnx, .weights or YOLOX .pth file."),
]
Cfg = Annotated[Path | None, typer.Option(help="The .cfg of Darknet weights, if not beside them.")]
Names = Annotated[
    Path | None, typer.Option(help="The .names of Darknet weights, if not beside them.")
]
Out = Annotated[
    Path | None, typer.Option(help="The output directory. By default, a new one in runs/.")
]
OptionalData = Annotated[Path | None, typer.Option(help=DATA_HELP)]
StudyOut = Annotated[
    Path | None, typer.Option(help="The directory to write or to resume. By default, one in runs/.")
]
Parallel = Annotated[
    int | None,
    typer.Option(min=1, help="Concurrent runs. By default, one for each GPU or CPU core."),
]
Ray = Annotated[str | None, typer.Option(help="Run on the Ray cluster at this address, or auto.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Import the external code that weights or a run name.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="See `yolo4 options`.")
]


def print_version(requested: bool) -> None:
    if requested:
        print(f"yolo4 {VERSION}")
        raise typer.Exit


@app.callback()
def prepare_process(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, help="Print the version.")
    ] = False,
) -> None:
    from yolo4.log import logger

    logger.propagate = False  # a dependency may install a handler on the root logger
    set_malloc_thresholds()


@app.command()
def train(
    config: Annotated[
        str | None,
        typer.Argument(help="A YAML or .cfg file, or a recipe such as small."),
    ] = None,
    overrides: Overrides = None,
    data: OptionalData = None,
    weights: Annotated[Path | None, typer.Option(help="A trained model to fine-tune.")] = None,
    cfg: Cfg = None,
    names: Names = None,
    out: Out = None,
    resume: Annotated[Path | None, typer.Option(help="Resume this run directory.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Train a detector."""
    if resume and config and OVERRIDE_PATTERN.match(config):
        overrides = [config, *(overrides or ())]
        config = None
    # The process has only imported modules, so its CPU time equals its wall-clock time.
    start_time = time.monotonic() - time.process_time()
    api.train(
        config,
        data,
        weights=weights,
        cfg=cfg,
        names=names,
        out=out,
        overrides=overrides or (),
        trust_code=trust_code,
        resume=resume,
        started=start_time,
    )


@app.command("eval")
def evaluate(
    model: Model,
    data: Annotated[Path, typer.Option(help=DATA_HELP)],
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "val",
    cfg: Cfg = None,
    names: Names = None,
    out: Out = None,
    trust_code: TrustCode = False,
) -> None:
    """Measure a model's COCO AP on labeled images."""
    with reserve_directory(out, "eval") as out:
        metrics = api.evaluate(
            model,
            data,
            cfg=cfg,
            names=names,
            split=split,
            out=out,
            overrides=overrides or (),
            trust_code=trust_code,
        )
    print(format_metrics(metrics))
    print(f"\nCurves, errors and the worst images: {out / api.REPORT_FILE}")


@app.command()
def check(
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    overrides: Overrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only JSON. The HTML report then needs --out.")
    ] = False,
    out: Out = None,
) -> None:
    """Validate a data set, and summarize its content."""
    data_directory = data if data.is_dir() or data.suffix.lower() == ".zip" else data.parent
    if not (out or as_json) and RUNS_DIRECTORY.resolve().is_relative_to(data_directory.resolve()):
        out = Path(tempfile.mkdtemp(prefix="yolo4-check-"))  # runs/ would be inside the data
    with nullcontext(out) if as_json else reserve_directory(out, "check") as out:
        report = api.check(data, out=out, overrides=overrides or ())
    if as_json:
        print(json.dumps(report.to_json()))
    else:
        print(f"{report}\nReport: {Path(out or '', api.REPORT_FILE)}")
    raise typer.Exit(0 if report.usable else 1)


@app.command()
def score(
    labels: Annotated[Path, typer.Argument(help="A COCO labels file.")],
    detections: Annotated[Path, typer.Argument(help="A COCO results file.")],
    out: Out = None,
) -> None:
    """Measure the COCO AP of a file of detections."""
    with reserve_directory(out, "score") as out:
        print(format_metrics(api.score(labels, detections, out=out)))
    print(f"\nmetrics.json is in {out}")


@app.command()
def predict(
    model: Model,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... [KEY=VALUE]...", help="Images, videos, directories and globs."
        ),
    ],
    cfg: Cfg = None,
    names: Names = None,
    out: Out = None,
    draw: Annotated[bool, typer.Option(help="Write images and videos with boxes.")] = True,
    labels: Annotated[bool, typer.Option("--labels", help="Write YOLO label files.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Detect objects in images and videos."""
    overrides = [
        text for text in sources if OVERRIDE_PATTERN.match(text) and not Path(text).exists()
    ]
    if not (files := [text for text in sources if text not in overrides]):
        raise UserError("Give an image, a video or a directory as SOURCE.")
    api.predict(
        model,
        files,
        cfg=cfg,
        names=names,
        out=out,
        draw=draw,
        labels=labels,
        overrides=overrides,
        trust_code=trust_code,
    )


@app.command()
def export(
    model: Model,
    format: Annotated[str, typer.Option(help="safetensors, onnx, pt2 or darknet.")],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The file. For darknet, the three files' stem.")
    ] = None,
    precision: Annotated[str, typer.Option(help="fp32, fp16, or for onnx int8.")] = "fp32",
    nms: Annotated[bool, typer.Option("--nms", help="onnx: include NMS in the graph.")] = False,
    data: Annotated[
        Path | None, typer.Option(help="A data set to verify AP and calibrate int8 on.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest acceptable decrease in AP.")
    ] = None,
    cfg: Cfg = None,
    names: Names = None,
    trust_code: TrustCode = False,
) -> None:
    """Export a model, and verify the exported file."""
    api.export(
        model,
        format,
        out,
        cfg=cfg,
        names=names,
        precision=precision,
        nms=nms,
        data=data,
        tolerance=tolerance,
        overrides=overrides or (),
        trust_code=trust_code,
    )


@app.command()
def ablate(
    study: Annotated[str, typer.Argument(help="A YAML file, or a shipped study such as quick.")],
    overrides: Overrides = None,
    data: OptionalData = None,
    out: StudyOut = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, and estimate their time.")
    ] = False,
    parallel: Parallel = None,
    ray: Ray = None,
    trust_code: TrustCode = False,
) -> None:
    """Measure the effect of each technique in an ablation study."""
    api.ablate(
        study,
        data,
        out=out,
        overrides=overrides or (),
        dry_run=dry_run,
        parallel=parallel,
        ray=ray,
        trust_code=trust_code,
    )


@app.command()
def tune(
    config: Annotated[str, typer.Argument(help="A YAML file with ranges, a config or a recipe.")],
    overrides: Overrides = None,
    data: OptionalData = None,
    out: StudyOut = None,
    parallel: Parallel = None,
    ray: Ray = None,
    trust_code: TrustCode = False,
) -> None:
    """Search for the hyperparameters with the highest validation AP."""
    api.tune(
        config,
        data,
        out=out,
        overrides=overrides or (),
        parallel=parallel,
        ray=ray,
        trust_code=trust_code,
    )


@app.command()
def stylize(
    styles: Annotated[Path, typer.Argument(help="A directory of images in the target style.")],
    data: Annotated[Path, typer.Option(help=DATA_HELP)],
    overrides: Overrides = None,
    out: Out = None,
    steps: Annotated[int, typer.Option(help="The number of training steps.")] = 600,
) -> None:
    """Train a generator for style transfer augmentation."""
    api.stylize(data, styles, out=out, steps=steps, overrides=overrides or ())


@app.command()
def doctor(
    overrides: Overrides = None,
    config: Annotated[str, typer.Option(help="The recipe or YAML file to probe.")] = "small",
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Verify and time each acceleration on this machine."""
    typer.echo("Probing. torch.compile takes minutes; train.compile=off skips it.", err=True)
    report = api.doctor(config, overrides=overrides or (), trust_code=trust_code)
    print(json.dumps(report.to_json()) if as_json else str(report))


@app.command()
def download(
    name: Annotated[
        str, typer.Argument(help="Such as yolov4-tiny, bccd, voc or coco; or a manifest file.")
    ],
    to: Annotated[
        Path | None, typer.Option(help="The destination directory. By default, data/.")
    ] = None,
) -> None:
    """Download released weights or a public data set."""
    print(f"Ready: {api.download(name, to=to)}")


@app.command()
def options(
    section: Annotated[str, typer.Argument(help="Such as train or model.head.")] = "",
) -> None:
    """List the config keys, with their values, defaults and descriptions."""
    for option in api.options(section):
        print(f"{option.key} = {option.default}   ({option.expects})\n    {option.meaning}")


def reject_repeated_options(arguments: list[str]) -> None:
    """Raise a UserError for a repeated option, of which Typer would keep only the last value."""
    names = Counter(text.partition("=")[0] for text in arguments if text.startswith("--"))
    for name, count in names.items():
        if count > 1:
            raise UserError(f"{name} is given {count} times. Give it once.")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(GC_THRESHOLD)
    try:
        reject_repeated_options(sys.argv[1:])
        app(prog_name="yolo4")
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename or 'writing results'}: {error.strerror or error}.")
    finally:
        gc.freeze()  # skips the garbage collection of torch's objects at exit
