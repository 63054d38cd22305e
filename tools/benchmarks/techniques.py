"""Each technique alone, on the demo's data: its AP, and its times relative to the baseline."""

import gc
import statistics
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from timeit import timeit

import yolo4
from benchmarks.harness import BenchmarkContext
from tests.option_cases import fill_placeholders, list_option_cases
from yolo4.config.loading import load_config
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.data.synthetic import generate_shapes
from yolo4.device import choose_device
from yolo4.models.factory import build_seeded_model
from yolo4.training.resolve import (
    resolve_step_settings,
)
from yolo4.training.train_step import build_train_step

Call = Callable[[], object]
EPOCH_COUNT = 4  # half of the demo's, so that AP does not saturate


def measure_techniques(
    benchmark: BenchmarkContext, setting_prefixes: list[str], styles: Path | None, device: str
) -> None:
    """Train and time the techniques that match `setting_prefixes`, or else all of them."""
    data = generate_shapes(benchmark.make_directory(), load_config("demo").data.generate)
    dataset = load_dataset(data)
    common_settings = [
        f"device={device}",
        f"train.epochs={EPOCH_COUNT}",
        "train.validation_share=0",
    ]
    images = [read_image(image.path) for image in dataset.get_split("val").images[:40]]

    @cache
    def train_demo(settings: tuple[str, ...]) -> Path:
        overrides = [*common_settings, *settings]
        with redirect_stdout(None):
            run = yolo4.train("demo", data, out=benchmark.make_directory(), overrides=overrides)
        return run.folder

    @cache
    def train_style() -> Path:
        style_images = styles or data / "val/images"
        with redirect_stdout(None):
            return yolo4.stylize(
                data, style_images, out=benchmark.make_directory(), overrides=["data.size=160"]
            )

    def make_step_calls(run_directory: Path) -> list[list[Call]]:
        """Return the calls for each multi-scale input size. They include building the batches."""
        config = load_config(run_directory / "config.yaml")
        image_cache = ImageCache(dataset.get_split("train"), config.data)
        batches = BatchDataset(image_cache, config.augment, config.train, 0)
        model = build_seeded_model(config, len(dataset.classes))
        train_step = build_train_step(
            config, model, resolve_step_settings(config, choose_device(device)), dataset.classes
        )
        batches_per_step = config.train.accumulate
        size_count = len(batches.schedule.input_sizes)

        def run_two_steps(first_step: int) -> None:  # some techniques act on every second step
            for step in (first_step, first_step + 1):
                indices = range(step * batches_per_step, (step + 1) * batches_per_step)
                step_batches = [batches.build_batch(BatchRequest(index)) for index in indices]
                train_step.run(step_batches, step, 1e-3).tolist()

        step_offsets = [0, 2, 4, 6, 8]  # the input size changes every 10 steps
        if size_count == 1:
            step_offsets *= 2
        return [
            [partial(run_two_steps, 10 * size_index + offset) for offset in step_offsets]
            for size_index in range(size_count)
        ]

    def make_prediction_calls(run_directory: Path, *settings: str) -> list[Call]:
        detector = yolo4.load(run_directory, overrides=[*settings, f"device={device}"])
        return [partial(detector.predict, image) for image in images]

    baseline_directory = train_demo(())
    (baseline_steps,) = make_step_calls(baseline_directory)
    baseline_predictions = make_prediction_calls(baseline_directory)

    def measure_case(name: str, settings: tuple[str, ...]) -> None:
        style = train_style() if "STYLE" in str(settings) else None
        filled_settings = fill_placeholders(settings, baseline_directory, style)
        nms_settings = [setting for setting in filled_settings if setting.startswith("nms.")]
        run_directory = train_demo(
            tuple(setting for setting in filled_settings if setting not in nms_settings)
        )
        overrides = [*nms_settings, f"device={device}"]
        metrics = yolo4.evaluate(run_directory / "last.safetensors", data, overrides=overrides)
        step_ratios = [
            _measure_time_ratio(calls, baseline_steps) for calls in make_step_calls(run_directory)
        ]
        predictions = make_prediction_calls(run_directory, *nms_settings)
        benchmark.log_result(
            "technique",
            setting=name,
            requirements=" ".join(setting for setting in settings if setting != name),
            AP=metrics["AP"],
            AP50=metrics["AP50"],
            step=statistics.mean(step_ratios),
            inference=_measure_time_ratio(predictions, baseline_predictions),
        )

    cases = [case for case in list_option_cases() if not case.is_hyperparameter]
    if setting_prefixes:
        cases = [case for case in cases if case.setting.startswith(tuple(setting_prefixes))]
    measure_case("baseline", ())
    for requirements in dict.fromkeys(case.requirements for case in cases if case.requirements):
        measure_case("baseline", requirements)
    for case in cases:
        measure_case(case.setting, (*case.requirements, case.setting))


def _measure_time_ratio(calls: list[Call], baseline_calls: list[Call]) -> float:
    """Return the median time ratio. The calls are interleaved to cancel drift in machine speed."""
    time_call = partial(timeit, setup=gc.enable, number=1)
    pairs = zip(calls, baseline_calls, strict=False)
    return statistics.median(time_call(call) / time_call(baseline) for call, baseline in pairs)
