"""Benchmarks yolo4 against its peers on this machine. docs/benchmarks.md gives the method.

Run it on an idle machine: python tools/benchmark.py --help
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for tests.option_cases

from benchmarks import (
    accuracy,
    commands,
    cuda,
    defaults,
    loader,
    overfit,
    prediction,
    reading,
    scoring,
    techniques,
)
from benchmarks.harness import BenchmarkContext
from yolo4 import set_malloc_thresholds

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
Data = Annotated[Path, typer.Argument(help="A dataset's directory or config file.")]


@app.callback()
def create_context(
    context: typer.Context,
    peer: Annotated[
        Path | None, typer.Option(help="A Python that has ultralytics==8.4.190.")
    ] = None,
    results: Annotated[Path, typer.Option(help="The file that results are appended to.")] = Path(
        "runs/benchmarks.jsonl"
    ),
) -> None:
    set_malloc_thresholds()  # as the yolo4 command does
    context.obj = context.with_resource(BenchmarkContext(peer, results))


@app.command("accuracy")
def run_accuracy(
    context: typer.Context,
    data: Data,
    share: Annotated[
        list[float], typer.Option(help="yolo4's time limit, as a fraction of the peer's.")
    ],
    recipe: Annotated[str, typer.Option(help="The peer's recipe: tuned or shipped.")] = "tuned",
    peer_seconds: Annotated[
        float | None, typer.Option(help="The peer's time, if already measured on this machine.")
    ] = None,
    seeds: int = 3,
    device: str = "cpu",
) -> None:
    """Measure test AP from scratch, in a fraction of the peer's time."""
    seconds = peer_seconds or accuracy.measure_peer_accuracy(context.obj, data, recipe, device)
    for time_fraction in share:
        accuracy.measure_yolo4_accuracy(context.obj, data, time_fraction, seconds, seeds, device)


@app.command("defaults")
def run_defaults(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="A dataset to crop objects from, such as COCO.")],
    minutes: float = 1,
    seeds: int = 3,
) -> None:
    """Ablate each tuned default, on large objects, small objects, many classes and few images."""
    defaults.measure_defaults(context.obj, data, minutes, seeds)


@app.command("loader")
def run_loader(
    context: typer.Context,
    data: Data,
    size: int = 640,
    cache: Annotated[list[str] | None, typer.Option(help="Values of data.cache.")] = None,
    photos: Annotated[bool, typer.Option(help="Enlarge some images to 12 megapixels.")] = False,
) -> None:
    """Time Mosaic batches on one core: from memory, from JPEG files and from the disk cache."""
    if photos:
        data = loader.generate_large_images(context.obj, data)
    loader.measure_loader(context.obj, data, size, cache or ["on", "off", "disk"])


@app.command("reading")
def run_reading(context: typer.Context, images: int = 118_000) -> None:
    """Time loading a synthetic dataset of COCO's size in each format, and a tenth of it."""
    for image_count in (images // 10, images):
        reading.measure_reading(context.obj, image_count)


@app.command("scoring")
def run_scoring(context: typer.Context, detections: int = 437_000) -> None:
    """Time `yolo4 score` against pycocotools."""
    scoring.measure_scoring(context.obj, detections)


@app.command("prediction")
def run_prediction(
    context: typer.Context,
    image: Path,
    weights: Annotated[Path, typer.Argument(help="The released yolov4-tiny.weights.")],
    cfg: Annotated[Path, typer.Argument(help="Its .cfg, for OpenCV.")],
    opencv: Annotated[Path, typer.Option(help="A Python that has OpenCV 4.")],
) -> None:
    """Time prediction from file to boxes, against OpenCV's DNN module and the peer."""
    prediction.measure_tiny(context.obj, image, weights, cfg, opencv)
    prediction.measure_small(context.obj, image)


@app.command("commands")
def run_commands(
    context: typer.Context,
    data: Data,
    model: Annotated[Path, typer.Argument(help="A model that has the dataset's classes.")],
    cfg: Annotated[Path | None, typer.Option(help="The .cfg of Darknet weights.")] = None,
    images: int = 1000,
) -> None:
    """Time each command and its Python equivalent, on eight images and on --images."""
    for image_count in (commands.WARMUP_IMAGE_COUNT, images):
        commands.measure_commands(context.obj, data, model, cfg, image_count)


@app.command("overfit")
def run_overfit(context: typer.Context, data: Data, device: str = "auto") -> None:
    """Check that yolov4-tiny and yolov4 overfit eight images."""
    for recipe in ("yolov4-tiny", "yolov4"):
        overfit.measure_overfitting(context.obj, data, recipe, device)


@app.command("switches")
def run_techniques(
    context: typer.Context,
    only: Annotated[
        list[str] | None, typer.Argument(help="Prefixes of the settings to run.")
    ] = None,
    styles: Annotated[Path | None, typer.Option(help="Images for augment.style.")] = None,
    device: str = "cpu",
) -> None:
    """Train and time each technique alone, on the demo's data."""
    techniques.measure_techniques(context.obj, only or [], styles, device)


@app.command("cuda")
def run_cuda_suite(
    context: typer.Context,
    data: Annotated[
        list[Path] | None, typer.Argument(help="Datasets for time to accuracy.")
    ] = None,
    rehearse: Annotated[
        bool, typer.Option(help="Run a smoke test on the CPU, at minimal sizes.")
    ] = False,
    only: Annotated[list[str] | None, typer.Option(help="Run only these steps.")] = None,
    seconds: float = 470,
) -> None:
    """Run every GPU check and measurement, within --seconds."""
    raise typer.Exit(cuda.run_suite(context.obj, data or [], rehearse, only or [], seconds))


if __name__ == "__main__":
    app()
