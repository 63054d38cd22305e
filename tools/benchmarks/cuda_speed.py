"""The CUDA suite's measurements, all with Mosaic and the real loader."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import torch

from benchmarks import accuracy
from benchmarks.cuda_checks import CudaSuiteContext
from benchmarks.harness import repeat_split
from yolo4.config.schema import Config
from yolo4.data.batches import BatchRequest, build_batch_dataset
from yolo4.data.image_cache import ImageCache
from yolo4.data.loader import choose_worker_count, iterate_batches
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.device import get_inference_dtype, synchronize_device
from yolo4.inference.backends.base import to_input
from yolo4.inference.detector import Detector
from yolo4.inference.postprocess import apply_nms, select_candidates_from_logits
from yolo4.losses.factory import build_loss
from yolo4.models import CoupledHead
from yolo4.models.factory import build_seeded_model
from yolo4.serialization.bundle import ModelBundle
from yolo4.structures.batch import Batch
from yolo4.training.train_step import AccelerationOptions

BATCH_SIZE = 64
EPOCH_SIZE = 3000  # images; a short epoch would time the start of the peer's loader
CANDIDATE_COUNT = 200


class TrainingCase(NamedTuple):
    recipe: str
    peer_model: str  # the nearest in FLOPs
    size: int
    overrides: tuple[str, ...] = ()
    is_streamed: bool = False  # yolo4 and the peer decode JPEG files in each epoch

    def load_config(self, suite: CudaSuiteContext) -> Config:
        overrides = [f"train.batch={BATCH_SIZE}", f"data.size={self.size}", *self.overrides]
        overrides.append(f"data.cache={'off' if self.is_streamed else 'on'}")
        return suite.load_config(self.recipe, *overrides)


STREAMED_OVERRIDES = (
    "model.width=0.5",
    "model.depth=0.33",
    "model.neck.convs=3",
    "augment.mixup=0",
)
CASES = {
    "yolov4": TrainingCase("yolov4", "yolov8l.yaml", 608),
    "small": TrainingCase("small", "yolo11n.yaml", 640),
    "streamed": TrainingCase("yolov4-modern", "yolov8s.yaml", 640, STREAMED_OVERRIDES, True),
}


def measure_training(suite: CudaSuiteContext, name: str, options: AccelerationOptions) -> None:
    config = CASES[name].load_config(suite)
    train_step = suite.build_train_step(config, options)
    implementation = " ".join(
        option for option, is_enabled in options._asdict().items() if is_enabled
    )

    def run_step(batch: Batch) -> None:
        train_step.run([batch], 1, 1e-3)

    _report_throughput(
        suite, name, implementation, config, run_step, train_step.acceleration.kernels
    )


def measure_plain_training(suite: CudaSuiteContext, name: str) -> None:
    """Time the baseline: the same model and loss in a standard mixed-precision loop."""
    config = CASES[name].load_config(suite)
    model = build_seeded_model(config, len(suite.dataset.classes)).to(suite.device)
    grid = model.head.build_grid(config.data.input_size, suite.device)
    loss = build_loss(config.loss, model.head)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def run_step(batch: Batch) -> None:
        images, targets = prepare_inputs(batch, suite.device, torch.float32)
        with torch.autocast(suite.device.type, torch.bfloat16):
            logits = model(images.contiguous())
        sums, normalizer = loss(logits, targets, grid)
        (sums.sum() / normalizer.clamp(min=len(images))).backward()
        optimizer.step()
        optimizer.zero_grad()

    _report_throughput(suite, name, "plain loop", config, run_step, render_on_gpu=False)


def measure_peer_training(suite: CudaSuiteContext, name: str) -> None:
    case = CASES[name]
    throughput, _ = suite.benchmark.run_peer(
        "throughput",
        case.peer_model,
        data=str(suite.benchmark.write_yolo_dataset(suite.dataset, _count_copies(suite))),
        imgsz=64 if suite.smoke_test else case.size,
        batch=BATCH_SIZE,
        epochs=2,
        val=False,
        close_mosaic=0,
        cache=False if case.is_streamed else "ram",
        **accuracy.get_peer_device_settings(suite.device.type),
    )
    implementation = f"peer {case.peer_model}"
    suite.benchmark.log_result(
        "training", case=name, implementation=implementation, images_per_second=throughput
    )


def measure_prediction(suite: CudaSuiteContext) -> None:
    """Time pixels to boxes at batch 1, against the unfused model in half precision.

    The weights are rng, and the threshold passes as many candidates as a crowded image has.
    """
    config = suite.load_config("yolov4", "inference.cuda_graphs=on", "data.cache=off")
    model = build_seeded_model(config, 80).to(suite.device)
    dtype = get_inference_dtype("auto", suite.device)
    grid = model.head.build_grid(config.data.input_size, suite.device)
    pixels = ImageCache(suite.dataset.get_split("train"), config.data)[0]

    def upload_image(dtype: torch.dtype) -> torch.Tensor:
        return to_input(torch.from_numpy(pixels).to(suite.device)[None], dtype).contiguous()

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight"):  # small activations, so that scores do not saturate
                parameter.fill_(0.3)
        head = cast(CoupledHead, model.head)
        for layer in head.get_output_layers():  # one confident class, so that objectness decides
            biases = layer.get_parameter("bias").view(1, -1, head.channels_per_anchor)
            head.split_logits(biases).class_logits[..., 0] = 5
        calibration_images = torch.rand(4, 3, *pixels.shape[:2], device=suite.device)
        torch.optim.swa_utils.update_bn([calibration_images], model)
        scores = grid.decode(model.eval()(upload_image(torch.float32))).scores
    threshold = float(scores.flatten().topk(CANDIDATE_COUNT).values[-1])
    detector = Detector(
        ModelBundle(model, config, list(map(str, range(80))), list(range(80))), threshold
    )
    model.to(dtype)

    @torch.inference_mode()
    def predict_eagerly() -> object:
        detections = apply_nms(
            select_candidates_from_logits(model(upload_image(dtype)), grid, threshold), config.nms
        )
        return [tensor.cpu() for tensor in detections[:4]]

    suite.benchmark.log_result(
        "prediction",
        boxes=len(detector.predict(pixels)[0].scores),
        milliseconds=1000 * _time_calls(suite, partial(detector.predict, pixels)),
        eager_milliseconds=1000 * _time_calls(suite, predict_eagerly),
    )
    _write_profile(suite, "prediction", partial(detector.predict, pixels))


def measure_time_to_accuracy(suite: CudaSuiteContext, data: Path) -> None:
    overrides = {"epochs": 1} if suite.smoke_test else {}
    seconds = accuracy.measure_peer_accuracy(
        suite.benchmark, data, "tuned", suite.device.type, **overrides
    )
    accuracy.measure_yolo4_accuracy(suite.benchmark, data, 1 / 5, seconds, 1, suite.device.type)


def _count_copies(suite: CudaSuiteContext) -> int:
    return 1 if suite.smoke_test else math.ceil(EPOCH_SIZE / len(suite.dataset.get_split("train")))


def _write_profile(suite: CudaSuiteContext, title: str, call: Callable[[], object]) -> None:
    """Append the most expensive kernels of one call to a file beside the results."""
    synchronize_device(suite.device)
    with torch.profiler.profile() as profiler:
        call()
        synchronize_device(suite.device)
    order = "self_cpu_time_total" if suite.smoke_test else "self_device_time_total"
    table = profiler.key_averages().table(sort_by=order, row_limit=50, max_name_column_width=120)
    with suite.benchmark.results_path.with_suffix(".profile.txt").open("a") as file:
        file.write(f"{title}\n{table}\n")


def _report_throughput(
    suite: CudaSuiteContext,
    name: str,
    implementation: str,
    config: Config,
    run_step: Callable[[Batch], object],
    render_on_gpu: bool,
) -> None:
    split = suite.dataset.get_split("train")
    if CASES[name].is_streamed:
        split = repeat_split(split, 8 * _count_copies(suite))  # too large for the GPU's pool
    dataset = build_batch_dataset(config, split)
    worker_count = choose_worker_count("auto", suite.device, dataset, render_on_gpu)
    requests = map(BatchRequest, itertools.count())
    batches = iterate_batches(dataset, requests, worker_count, suite.device, render_on_gpu)
    with closing(batches):
        seconds = _time_calls(suite, lambda: run_step(next(batches)))
        suite.benchmark.log_result(
            "training",
            case=name,
            implementation=implementation,
            images_per_second=config.train.batch / seconds,
            peak_gb=None if suite.smoke_test else torch.cuda.max_memory_allocated() / 1e9,
        )
        _write_profile(suite, f"{name}, {implementation}", lambda: run_step(next(batches)))


def _time_calls(suite: CudaSuiteContext, call: Callable[[], object]) -> float:
    """Return seconds per call. A first round warms up, and consumes the prefetched batches."""
    rounds = [(2, 0), (2, 0)] if suite.smoke_test else [(25, 0), (15, 2)]
    for min_calls, min_seconds in rounds:
        call_count = 0
        start_time = time.perf_counter()
        while call_count < min_calls or time.perf_counter() < start_time + min_seconds:
            call()
            call_count += 1
        synchronize_device(suite.device)
    return (time.perf_counter() - start_time) / call_count
