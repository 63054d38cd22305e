"""The time of each command as a process, and of its Python equivalent in a warm process."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any, NamedTuple

import yolo4
from benchmarks.harness import BenchmarkContext, run_yolo4
from yolo4.data.load import load_dataset
from yolo4.log import suppress_output

SETTINGS = ["data.size=320", "train.epochs=1"]
STUDY_YAML = "seeds: 1\nfactors: {giou: {loss.box: giou}}\n"  # two runs, like `trials=1`
WARMUP_IMAGE_COUNT = 8
STYLE_STEPS = 10


class CommandCase(NamedTuple):
    name: str
    arguments: list[object]  # of the command, without --out
    call_python_api: Callable[[Path], Any]  # its argument is `out`


def measure_commands(
    benchmark: BenchmarkContext, data: Path, model: Path, cfg: Path | None, image_count: int
) -> None:
    """Use `image_count` validation images, repeated if necessary, as both train and val."""
    dataset = load_dataset(data)
    val_split = dataset.get_split("val")
    subset = val_split.subset(range(min(image_count, len(val_split))))
    copy_count = round(image_count / len(subset))
    dataset_config = benchmark.write_yolo_dataset(
        replace(dataset, splits={"train": subset, "val": subset}), copy_count, copy_count
    )
    for case in _list_cases(benchmark, dataset_config, model, cfg):
        usage = run_yolo4(*case.arguments, "--out", benchmark.make_directory() / "out")
        with suppress_output():
            if image_count <= WARMUP_IMAGE_COUNT:  # larger counts run later, after the imports
                case.call_python_api(benchmark.make_directory() / "out")
            call = partial(case.call_python_api, benchmark.make_directory() / "out")
            seconds = timeit(call, gc.enable, number=1)
        benchmark.log_result(
            "command",
            name=case.name,
            images=copy_count * len(subset),
            python_seconds=seconds,
            **usage._asdict(),
        )


def _list_cases(
    benchmark: BenchmarkContext, data: Path, model: Path, cfg: Path | None
) -> list[CommandCase]:
    image_directory = data.parent / "val" / "images"
    evaluation_directory = benchmark.make_directory()
    with suppress_output():
        yolo4.evaluate(model, data, cfg=cfg, out=evaluation_directory)
    coco_files = evaluation_directory / "labels.json", evaluation_directory / "detections.json"
    study = benchmark.make_directory() / "study.yaml"
    study.write_text(STUDY_YAML)
    model_arguments = [model, "--cfg", cfg] if cfg else [model]
    data_arguments = ["--data", data]
    return [
        CommandCase("check", ["check", data], lambda out: yolo4.check(data, out=out)),
        CommandCase(
            "train",
            ["train", "small", *data_arguments, *SETTINGS],
            lambda out: yolo4.train("small", data, out=out, overrides=SETTINGS),
        ),
        CommandCase(
            "eval",
            ["eval", *model_arguments, *data_arguments],
            lambda out: yolo4.evaluate(model, data, cfg=cfg, out=out),
        ),
        CommandCase("score", ["score", *coco_files], lambda out: yolo4.score(*coco_files, out=out)),
        CommandCase(
            "predict",
            ["predict", *model_arguments, image_directory],
            lambda out: yolo4.predict(model, image_directory, cfg=cfg, out=out),
        ),
        CommandCase(
            "export",
            ["export", *model_arguments, "--format", "darknet", *data_arguments],
            lambda out: yolo4.export(model, "darknet", out, cfg=cfg, data=data),
        ),
        CommandCase(
            "ablate",
            ["ablate", study, *data_arguments, *SETTINGS],
            lambda out: yolo4.ablate(study, data, out=out, overrides=SETTINGS),
        ),
        CommandCase(
            "tune",
            ["tune", "small", *data_arguments, *SETTINGS, "trials=1"],
            lambda out: yolo4.tune("small", data, out=out, overrides=[*SETTINGS, "trials=1"]),
        ),
        CommandCase(
            "stylize",
            ["stylize", image_directory, *data_arguments, "--steps", STYLE_STEPS],
            lambda out: yolo4.stylize(data, image_directory, out=out, steps=STYLE_STEPS),
        ),
    ]
