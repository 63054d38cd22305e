"""The Python API. Each command calls one of these functions.

Imports are deferred to each call, so that help and config errors do not wait for torch.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from yolo4.errors import UserError
from yolo4.exporters.options import ExportOptions
from yolo4.file_io import StrPath, lock_outputs, reserve_directory, resolve_output_directory
from yolo4.training.callbacks import Callback, CallbackList

if TYPE_CHECKING:
    from yolo4.config.loading import Overrides
    from yolo4.config.options import OptionInfo
    from yolo4.config.schema import Config
    from yolo4.data.dataset import DatasetSplit
    from yolo4.data.user_dataset import MapDataset
    from yolo4.diagnostics import DoctorReport
    from yolo4.evaluation.coco import Metrics
    from yolo4.inference.detector import Detector
    from yolo4.reports.data_check import DatasetReport
    from yolo4.serialization.bundle import ExportedModel, ModelBundle
    from yolo4.studies.analysis import AblationResult
    from yolo4.studies.tuning import TuningResult
    from yolo4.training.launch import TrainingResult

METRICS_FILE = "metrics.json"
LABELS_FILE = "labels.json"
CLASSES_FILE = "classes.csv"
REPORT_FILE = "report.html"
_RESUME_KEYS = (
    "device",
    "data.path",
    "data.workers",
    "data.cache",
    "data.cache_directory",
    "inference.batch",
    "loss.teacher",
    "augment.style",
    "train.cuda_graphs",
    "train.kernels",
    "train.compile",
    "train.loggers",
)
_EXPORT_KEYS = (
    "data.size",
    "data.resize",
    "data.val_fraction",
    "data.split_seed",
    "data.split_by",
    "nms.",
)
_INFERENCE_KEYS = ("seed", "device", *_EXPORT_KEYS, "inference.")


def train(
    config: StrPath | None = None,
    data: StrPath | MapDataset | None = None,
    *,
    val_data: MapDataset | None = None,
    classes: Sequence[str] | None = None,
    weights: StrPath | None = None,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    out: StrPath | None = None,
    overrides: Overrides = (),
    callbacks: Iterable[Callback] = (),
    trust_code: bool = False,
    resume: StrPath | None = None,
    started: float | None = None,
) -> TrainingResult:
    """Train a detector, or resume a run.

    Args:
        config: A YAML file, a Darknet .cfg file, or the name of a recipe such as "small".
        data: A data set's directory, config file or .zip file. Or a map-style data set whose
            items are `(image, boxes, labels)` or `(image, {"boxes": ..., "labels": ...})`. An
            image is a path, a PIL image, a uint8 [H, W, C] array or a [C, H, W] tensor, in RGB.
            Boxes are [N, 4] pixel xyxy, and labels are [N] class indices. Each item is read once.
        val_data: The validation items, for a map-style `data`. By default, `data.val_fraction` of
            `data` is held out.
        classes: The name of each class index, for a map-style `data`. By default, "class 0", ...
        weights: A model to fine-tune, as for `load`.
        cfg: The .cfg file of Darknet weights, if it is not beside them.
        names: The .names file of Darknet weights, if it is not beside them.
        out: The run directory, which must be new or empty. By default, a new one in runs/.
        overrides: Config values, as a mapping such as `{"train.epochs": 50}` or as strings such
            as "train.epochs=50".
        callbacks: `Callback` objects, which are called in this order. A run does not store them.
        trust_code: Whether to import the external code that `weights`, `loss.teacher` or the
            resumed run names.
        resume: The directory of a run to continue, in place of `config` and `out`.
        started: The time.monotonic() from which `train.minutes` counts. By default, now.

    Returns:
        The run directory and the final validation metrics. It is accepted wherever a model is.

    Raises:
        UserError: If an argument, the config or the data is invalid, if training diverges, or if
            memory or disk space runs out.
        KeyboardInterrupt: After SIGINT or SIGTERM, once a checkpoint is saved.
    """
    start_time = time.monotonic() if started is None else started
    from yolo4.config.loading import check_overrides, load_config, merge_overrides
    from yolo4.config.misreadings import check_misread_values

    callback_list = CallbackList(callbacks)
    paths = {"train.weights": weights, "train.weights_cfg": cfg, "train.weights_names": names}
    user_dataset = None
    if data is None or isinstance(data, str | os.PathLike):
        paths["data.path"] = data
        if val_data is not None or classes is not None:
            raise UserError("val_data and classes need a map-style data set as data, not a path.")
    else:
        user_dataset = data
    overrides = merge_overrides(overrides, {key: Path(path) for key, path in paths.items() if path})

    if resume is not None:
        if config or out:
            raise UserError("--resume uses the run's own config and directory. Give neither.")
        if user_dataset is not None:
            raise UserError("A resumed run reads the copy of the data in its directory. Omit data.")
        changes = check_overrides(overrides, _RESUME_KEYS, "a resumed run")
    elif config is None:
        raise UserError("Give a config, as in `yolo4 train small --data DATA`, or --resume RUN.")
    else:
        run_config = load_config(config, overrides)
        check_misread_values(run_config)
        if user_dataset is None and not (run_config.data.path or run_config.data.generate):
            raise UserError("No data to train on. Give --data DATA, or try `yolo4 train demo`.")
    from yolo4.data.user_dataset import UserData
    from yolo4.distributed.process_group import is_worker_rank
    from yolo4.training.finetune import load_pretrained_model
    from yolo4.training.launch import resume_run, run_worker_rank, start_run
    from yolo4.training.teacher import check_teacher_is_trusted

    if is_worker_rank():
        return run_worker_rank()
    if config is None:
        run_directory = Path(resume or "").expanduser()
        return resume_run(run_directory, changes, start_time, callback_list, trust_code)
    check_teacher_is_trusted(run_config.loss, trust_code)
    if source := load_pretrained_model(run_config, trust_code):
        run_config = load_config(config, overrides, source.config)
    user_data = None if user_dataset is None else UserData(user_dataset, val_data, classes)
    with reserve_directory(out, Path(config).stem) as run_directory:
        return start_run(run_config, source, run_directory, start_time, callback_list, user_data)


def load(
    model: StrPath,
    *,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
) -> Detector:
    """Load a model for inference.

    Args:
        model: A run directory, or a .safetensors, .onnx, .weights or YOLOX .pth file.
        cfg: The .cfg file of Darknet weights, if it is not beside them.
        names: The .names file of Darknet weights, if it is not beside them.
        overrides: Values for `device`, `seed`, `data.size`, `data.resize`, `nms.*` and
            `inference.*`, as in `train`.
        trust_code: Whether to import the external code that the model names.

    Returns:
        A detector, with the methods `predict` and `stream`.

    Raises:
        UserError: If the model cannot be read or names untrusted code, or an override is invalid.
    """
    loaded_model = _load_model(model, cfg, names, overrides, trust_code)
    from yolo4.inference.detector import Detector

    return Detector(loaded_model)


def predict(
    model: StrPath,
    sources: StrPath | Iterable[StrPath],
    *,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    out: StrPath | None = None,
    draw: bool = True,
    labels: bool = False,
    overrides: Overrides = (),
    trust_code: bool = False,
) -> Path:
    """Detect objects in images and videos, and write detections.json.

    Args:
        model: A run directory, or a .safetensors, .onnx, .weights or YOLOX .pth file.
        sources: One or more images, videos, directories or glob patterns.
        cfg: The .cfg file of Darknet weights, if it is not beside them.
        names: The .names file of Darknet weights, if it is not beside them.
        out: The output directory. By default, a new one in runs/.
        draw: Whether to write copies of the images and videos with their boxes.
        labels: Whether to write YOLO label files.
        overrides: Values for `device`, `seed`, `data.size`, `data.resize`, `nms.*` and
            `inference.*`, as in `train`.
        trust_code: Whether to import the external code that the model names.

    Returns:
        The output directory.

    Raises:
        UserError: If the model or an argument is invalid. Also after an unreadable file or frame,
            SIGINT or SIGTERM: the completed results are kept, and the message lists the others.
    """
    detector = load(model, cfg=cfg, names=names, overrides=overrides, trust_code=trust_code)
    from yolo4.inference.predict import predict_files

    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    with reserve_directory(out, "predict") as output_directory:
        return predict_files(detector, paths, output_directory, draw, labels)


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    split: str = "val",
    out: StrPath | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
) -> Metrics:
    """Compute a model's COCO statistics on one split of a data set.

    Args:
        model: A run directory, or a .safetensors, .onnx, .weights or YOLOX .pth file.
        data: A data set's directory, config file or .zip file.
        cfg: The .cfg file of Darknet weights, if it is not beside them.
        names: The .names file of Darknet weights, if it is not beside them.
        split: "train", "val", "test" or "all".
        out: A directory for metrics.json, detections.json, labels.json, classes.csv and
            report.html. By default, nothing is written.
        overrides: Values for `device`, `seed`, `data.size`, `data.resize`, `nms.*` and
            `inference.*`, as in `train`.
        trust_code: Whether to import the external code that the model names.

    Returns:
        The content of metrics.json: statistics such as `AP` and `AP50`, `per_class` and `errors`.

    Raises:
        UserError: If the model or the data is invalid, they have no class in common, or `out`
            already contains one of the files.
    """
    from yolo4.config.loading import merge_overrides

    # A threshold that was stored for prediction would truncate the precision-recall curve.
    overrides = merge_overrides({"nms.score": "auto"}, overrides)
    loaded_model = _load_model(model, cfg, names, overrides, trust_code)
    from yolo4.data.coco_json import DETECTIONS_FILE, write_json
    from yolo4.evaluation.evaluator import analyze_errors, evaluate_model
    from yolo4.evaluation.scored_data import load_evaluation_dataset

    def is_training_split(train_split: DatasetSplit) -> bool:
        from yolo4.training.input_hashes import matches_checkpoint

        return matches_checkpoint(Path(model).expanduser(), train_split)

    dataset = load_evaluation_dataset(data, split, loaded_model, is_training_split)
    images = dataset.get_split(split)
    file_names = (METRICS_FILE, DETECTIONS_FILE, LABELS_FILE, CLASSES_FILE, REPORT_FILE)
    output_directory = None
    if out is not None:
        output_directory = resolve_output_directory(out, file_names, dataset.directories)
    evaluation = evaluate_model(loaded_model, dataset, images)
    metrics, matches = analyze_errors(evaluation, images, dataset.classes)
    if output_directory:
        from yolo4.reports.evaluation import write_evaluation_report
        from yolo4.reports.tables import build_class_table

        subtitle = f"{os.fspath(model)} on the {len(images)} {split} images of {data}"
        with lock_outputs(output_directory, file_names):
            _write_metrics(output_directory, metrics)
            write_json(output_directory / DETECTIONS_FILE, evaluation.detections)
            write_json(output_directory / LABELS_FILE, evaluation.labels)
            (output_directory / CLASSES_FILE).write_bytes(build_class_table(metrics).to_csv())
            report_path = output_directory / REPORT_FILE
            write_evaluation_report(report_path, subtitle, metrics, matches, dataset.classes)
    return metrics


def check(data: StrPath, *, out: StrPath | None = None, overrides: Overrides = ()) -> DatasetReport:
    """Validate a data set, and summarize its content.

    Args:
        data: A data set's directory, config file or .zip file.
        out: A directory for report.html. By default, nothing is written.
        overrides: Values for `data.size`, `data.resize` and `model.head.anchors`, as in `train`.

    Returns:
        The report. It lists the errors in the data, and its `usable` is False if there are any.

    Raises:
        UserError: If an override is invalid, or `out` is inside the data or has a report already.
    """
    allowed_keys = ("data.size", "data.resize", "model.head.anchors")
    config = _build_default_config(overrides, allowed_keys, "a check")
    from yolo4.reports.data_check import check_data

    report = check_data(data, config)
    if out is not None:
        protected_directories = {Path(data)} if Path(data).is_dir() else set()
        if report.dataset:
            protected_directories = report.dataset.directories
        output_directory = resolve_output_directory(out, [REPORT_FILE], protected_directories)
        with lock_outputs(output_directory, [REPORT_FILE]):
            report.write_html(output_directory / REPORT_FILE)
    return report


def export(
    model: StrPath,
    format: str,
    out: StrPath | None = None,
    *,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    precision: str = "fp32",
    nms: bool = False,
    data: StrPath | None = None,
    tolerance: float | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
) -> Path:
    """Export a model, and verify the result against it. A file that fails is not kept.

    Args:
        model: A run directory, or a .safetensors, .onnx, .weights or YOLOX .pth file.
        format: "safetensors", "onnx", "pt2" or "darknet".
        out: The file, or for darknet the stem of its three files. By default, one in runs/.
        cfg: The .cfg file of Darknet weights, if it is not beside them.
        names: The .names file of Darknet weights, if it is not beside them.
        precision: "fp32"; "fp16" for safetensors and onnx; or "int8" for onnx.
        nms: Whether an onnx file includes non-maximum suppression.
        data: A data set on which AP is compared too, and on which int8 is calibrated.
        tolerance: The largest acceptable decrease in AP. It needs `data`.
        overrides: Values for `seed`, `data.size`, `data.resize` and `nms.*`, as in `train`.
        trust_code: Whether to import the external code that the model names.

    Returns:
        The file that contains the weights.

    Raises:
        UserError: If an argument is invalid, the file exists, the format cannot represent the
            model, or verification fails.
    """
    from yolo4.config.loading import check_overrides, override_config

    export_options = ExportOptions(format, precision, nms, data is not None, tolerance)
    changes = check_overrides(overrides, ("seed", "device", *_EXPORT_KEYS), "an export")
    if changes.get("device", "cpu") not in ("auto", "cpu"):
        raise UserError("An export is written and checked on the CPU, and runs on any device.")
    export_options.check_keys(changes)
    with reserve_directory(out or None, "export") as destination:
        paths = export_options.resolve_paths(destination)
        from yolo4.evaluation.scored_data import load_evaluation_dataset
        from yolo4.exporters.exporter import export_model
        from yolo4.serialization.load import load_torch_model

        bundle = load_torch_model(model, cfg, names, trust_code=trust_code)
        bundle = bundle._replace(config=override_config(bundle.config, changes | {"device": "cpu"}))
        dataset = None
        if data is not None:  # two APs are compared on the same images, so a leak does not matter
            dataset = load_evaluation_dataset(data, "val", bundle, lambda _: True)
        output_directory = resolve_output_directory(
            paths[0].parent, (), dataset.directories if dataset else ()
        )
        with lock_outputs(output_directory, [path.name for path in paths]):
            export_model(bundle, export_options, paths, dataset)
    return paths[0]


def ablate(
    study: StrPath,
    data: StrPath | None = None,
    *,
    out: StrPath | None = None,
    overrides: Overrides = (),
    dry_run: bool = False,
    parallel: int | None = None,
    ray: str | None = None,
    trust_code: bool = False,
) -> AblationResult:
    """Train the missing runs of an ablation study, and estimate the effect of each factor.

    Args:
        study: A YAML file, or the name of a shipped study such as "quick".
        data: A data set's directory, config file or .zip file.
        out: The study directory, whose finished runs are reused. By default, one in runs/.
        overrides: The study's own keys, such as "seeds=5", or config values for all of its runs.
        dry_run: Whether to only list the runs and estimate their time.
        parallel: The number of concurrent runs. By default, one for each GPU or CPU core.
        ray: The address of a Ray cluster to run on, or "auto".
        trust_code: Whether to import the external code that `train.weights` or `loss.teacher`
            names.

    Returns:
        The result, with one item of `effects` for each comparison.

    Raises:
        UserError: If the study, the config of one of its runs or the data is invalid.
    """
    from yolo4.studies.study import read_study

    parsed_study = read_study(study, data, overrides, trust_code)
    from yolo4.studies.ablation import run_study

    return run_study(parsed_study, out, dry_run, parallel, ray)


def tune(
    config: StrPath,
    data: StrPath | None = None,
    *,
    out: StrPath | None = None,
    overrides: Overrides = (),
    parallel: int | None = None,
    ray: str | None = None,
    trust_code: bool = False,
) -> TuningResult:
    """Search for the hyperparameters with the highest validation AP.

    Args:
        config: A tuning file with `ranges`, or a config or a recipe, for the default ranges.
        data: A data set's directory, config file or .zip file.
        out: The search's directory, whose finished trials are reused. By default, one in runs/.
        overrides: The tuning file's own keys, or config values for all of its trials.
        parallel: The number of concurrent runs. By default, one for each GPU or CPU core.
        ray: The address of a Ray cluster to run on, or "auto".
        trust_code: Whether to import the external code that `train.weights` or `loss.teacher`
            names.

    Returns:
        The best `values`, their `ap` and the `base_ap`. It is accepted wherever a config is.

    Raises:
        UserError: If the search space or the data is invalid, or the `tune` extra is missing.
    """
    from yolo4.studies.search_space import read_search_space

    search_space = read_search_space(config, data, overrides, trust_code)
    from yolo4.studies.tuning import run_search

    return run_search(search_space, out, parallel, ray)


def stylize(
    data: StrPath,
    styles: StrPath,
    *,
    out: StrPath | None = None,
    steps: int = 600,
    overrides: Overrides = (),
) -> Path:
    """Train a generator that transfers the style of some images to a data set's.

    Args:
        data: A data set's directory, config file or .zip file.
        styles: A directory of images in the target style.
        out: The output directory. By default, a new one in runs/.
        steps: The number of training steps.
        overrides: Values for `seed`, `device` and `data.size`, as in `train`.

    Returns:
        The output directory, which is the value for `augment.style`.

    Raises:
        UserError: If an argument or the data is invalid, or `out` already contains a generator.
    """
    config = _build_default_config(overrides, ("seed", "device", "data.size"), "stylize")
    from yolo4.training.style_training import train_style_generator

    with reserve_directory(out, "style") as output_directory:
        return train_style_generator(data, styles, output_directory, steps, config)


def doctor(
    config: StrPath = "small", *, overrides: Overrides = (), trust_code: bool = False
) -> DoctorReport:
    """Verify and time each acceleration on this machine, and cache the results.

    Args:
        config: The YAML file or the recipe whose model, input size and batch size are probed.
        overrides: Config values, as in `train`.
        trust_code: Whether to import the external code that `loss.teacher` names.

    Returns:
        The report. `str` formats it as Markdown, and its `to_json` returns plain values.

    Raises:
        UserError: If the config is invalid, or its device does not exist.
    """
    from yolo4.config.loading import load_config

    probe_config = load_config(config, overrides)
    from yolo4.diagnostics import diagnose_machine

    return diagnose_machine(probe_config, trust_code)


def download(name: StrPath, *, to: StrPath | None = None) -> Path:
    """Download released weights or a public data set.

    Args:
        name: A name such as "yolov4-tiny", "bccd", "voc" or "coco", or a manifest file.
        to: The destination directory. By default, data/.

    Returns:
        The path of the weights or of the data set.

    Raises:
        UserError: If the name is unknown, the download fails, or the `download` extra is missing.
    """
    from yolo4.data import downloads

    return downloads.download(name, to)


def score(labels: StrPath, detections: StrPath, *, out: StrPath | None = None) -> Metrics:
    """Compute the COCO statistics of a file of detections.

    Args:
        labels: A COCO labels file.
        detections: A COCO results file.
        out: A directory for metrics.json. By default, nothing is written.

    Returns:
        The content of metrics.json: statistics such as `AP` and `AP50`, and `per_class`.

    Raises:
        UserError: If a file is invalid, or `out` already contains metrics.json.
    """
    from yolo4.data.coco_json import read_detections
    from yolo4.data.readers.coco_variants import read_normalized_labels
    from yolo4.evaluation.coco import compute_coco_metrics

    output_directory = None if out is None else resolve_output_directory(out, [METRICS_FILE])
    ground_truth = read_normalized_labels(Path(labels))
    if not (ground_truth.images and ground_truth.categories):
        raise UserError(f"{labels}: there are no images or no categories to score against.")
    results = read_detections(Path(detections))
    metrics = compute_coco_metrics(ground_truth, results, source=str(detections))
    if output_directory:
        with lock_outputs(output_directory, [METRICS_FILE]):
            _write_metrics(output_directory, metrics)
    return metrics


def options(section: str = "") -> list[OptionInfo]:
    """List config keys.

    Args:
        section: A section such as "train" or "model.head". By default, all of them.

    Returns:
        One item for each key, with the fields `key`, `default`, `expects` and `meaning`.

    Raises:
        UserError: If there is no such section.
    """
    from yolo4.config.options import list_section_options

    return list_section_options(section)


def _build_default_config(
    overrides: Overrides, allowed_keys: tuple[str, ...], job_name: str
) -> Config:
    from yolo4.config.loading import check_overrides, override_config
    from yolo4.config.schema import Config

    return override_config(Config(), check_overrides(overrides, allowed_keys, job_name))


def _load_model(
    source: StrPath,
    cfg: StrPath | None,
    names: StrPath | None,
    overrides: Overrides,
    trust_code: bool,
) -> ModelBundle | ExportedModel:
    from yolo4.config.loading import check_overrides, override_config

    changes = check_overrides(overrides, _INFERENCE_KEYS, "a trained model")  # before torch loads
    from yolo4.serialization.load import load_inference_model

    model = load_inference_model(source, cfg, names, trust_code)
    return model._replace(config=override_config(model.config, changes))


def _write_metrics(output_directory: Path, metrics: Metrics) -> None:
    text = json.dumps(metrics, indent=2, ensure_ascii=False)
    (output_directory / METRICS_FILE).write_text(text + "\n", encoding="utf-8")
