"""Generated from the schema: every option has an effect, trains, saves and exports."""

import itertools
import random
from functools import cache
from pathlib import Path

import pytest
import torch

import yolo4
from tests.helpers import build_random_model, load_config_with_anchors, randomize_batch_norm
from tests.option_cases import fill_placeholders, list_option_cases
from yolo4.config.loading import list_recipe_names, load_config
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.images import read_image
from yolo4.data.load import load_dataset
from yolo4.inference.detector import Detector
from yolo4.models.factory import build_seeded_model
from yolo4.optim.schedule import TrainingSchedule
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.onnx_import import import_onnxruntime
from yolo4.serialization.safetensors_io import load_weights, save_weights
from yolo4.training.resolve import (
    resolve_schedule_settings,
    resolve_step_settings,
)
from yolo4.training.train_step import build_train_step

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
BASE_OVERRIDES = ("data.size=96x64", "train.batch=3", "train.precision=fp32")
CASES = [case for case in list_option_cases() if case.setting not in BASE_OVERRIDES]
NMS_CASES = [case for case in CASES if case.key.startswith("nms.")]
TRAINING_CASES = [case for case in CASES if case not in NMS_CASES]
PROGRESS_VALUES = (0.03, 0.5, 0.85)  # in the warm-up, the main phase and the no-mosaic phase
CLASSES = ["disc", "square", "triangle"]
TEST_IMAGES = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
WEIGHTS_PATH = Path("model.safetensors")


@pytest.fixture(scope="module")
def train_model(synthetic_dataset, trained_run, tmp_path_factory):
    split = load_dataset(synthetic_dataset).get_split("train")
    style_directory = yolo4.stylize(
        synthetic_dataset,
        synthetic_dataset / "val/images",
        out=tmp_path_factory.mktemp("style"),
        steps=1,
    )

    @cache
    def train_model(settings, device):
        """Return the EMA model after three steps, each of which must have a finite gradient."""
        overrides = fill_placeholders(settings, trained_run.folder, style_directory)
        config = load_config_with_anchors(*BASE_OVERRIDES, *overrides, f"device={device}")
        dataset = BatchDataset(ImageCache(split, config.data), config.augment, config.train, 0)
        model = build_seeded_model(config, len(CLASSES))
        step_settings = resolve_step_settings(config, torch.device(device))
        train_step = build_train_step(config, model, step_settings, CLASSES)
        schedule = TrainingSchedule(resolve_schedule_settings(config, len(split)), 0)
        for step, progress in enumerate(PROGRESS_VALUES):
            schedule.progress = progress
            indices = range(10 * step, 10 * step + config.train.accumulate)
            batches = [dataset.build_batch(BatchRequest(index, progress)) for index in indices]
            lr = step_settings.optimizer.peak_lr * schedule.get_lr_factor()
            train_step.run(batches, step, lr, progress)
            assert train_step.consecutive_nonfinite_steps == 0
        return ModelBundle(train_step.ema.model.cpu(), config, CLASSES, [0, 1, 2])

    return train_model


@torch.no_grad()
def predict_all_priors(bundle, images=TEST_IMAGES):
    """Return the fields of Predictions that the model has."""
    grid = bundle.network.head.build_grid((images.shape[3], images.shape[2]), images.device)
    return [field for field in grid.decode(bundle.network(images)) if field is not None]


def have_equal_predictions(first_bundle, second_bundle):
    return all(map(torch.equal, *map(predict_all_priors, (first_bundle, second_bundle))))


def get_tensor_shapes(bundle):
    return {name: tensor.shape for name, tensor in bundle.network.fuse().state_dict().items()}


def check_weights_round_trip(bundle):
    save_weights(bundle, WEIGHTS_PATH)
    actual = predict_all_priors(load_weights(WEIGHTS_PATH))
    torch.testing.assert_close(actual, predict_all_priors(bundle), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", TRAINING_CASES, ids=lambda case: case.setting)
def test_option_changes_trained_model(train_model, case, device):
    baseline = train_model(case.requirements, device)
    variant = train_model((*case.requirements, case.setting), device)
    assert not have_equal_predictions(baseline, variant)
    if case.key.startswith("model."):
        check_weights_round_trip(variant)
        return
    # A freebie leaves the inference model's structure unchanged, and deterministic.
    assert variant.config.model == baseline.config.model
    assert get_tensor_shapes(variant) == get_tensor_shapes(baseline)
    assert str(variant.network) == str(baseline.network)
    assert have_equal_predictions(variant, variant)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", NMS_CASES, ids=lambda case: case.setting)
def test_nms_option_changes_detections(synthetic_dataset, case, device):
    image = read_image(synthetic_dataset / "val/images/00000.jpg")

    def detect_objects(*settings):
        bundle = build_random_model("data.size=96", "nms.iou=0.2", f"device={device}", *settings)
        (detections,) = Detector(bundle, 0.001).predict(image)
        return detections.boxes.tolist(), detections.scores.tolist()

    assert detect_objects(*case.requirements) != detect_objects(*case.requirements, case.setting)


def list_model_choices():
    """Return the settings of each categorical `model` key, with its default first."""
    choices = {}
    for case in CASES:
        if case.key.startswith("model.") and not case.is_hyperparameter:
            (option,) = yolo4.options(case.key)
            choices.setdefault(case.key, [f"{case.key}={option.default}"]).append(case.setting)
    del choices["model.head.anchors"]
    return list(choices.values())


@cache
def is_valid_config(settings):
    try:
        load_config("small", settings)
    except yolo4.UserError:
        return False
    return True


@cache
def build_covering_array(strength):
    """Return seeded model configs that contain every valid combination of `strength` choices."""
    choices, rng, rows = list_model_choices(), random.Random(0), []
    uncovered = {
        combination
        for keys in itertools.combinations(choices, strength)
        for combination in itertools.product(*keys)
        if is_valid_config(combination)
    }

    def sample_row(required_settings):
        row = []
        for settings in choices:
            random_setting = rng.choice(settings)
            required = set(settings).intersection(required_settings)
            row.append(required.pop() if required else random_setting)
        return tuple(row)

    def count_uncovered(row):
        return len(uncovered.intersection(itertools.combinations(row, strength)))

    while uncovered:
        combination = rng.choice(sorted(uncovered))
        candidates = [sample_row(combination) for _ in range(30)]
        candidates.sort(key=count_uncovered, reverse=True)
        if best_row := next(filter(is_valid_config, candidates), None):
            rows.append(best_row)
            uncovered -= set(itertools.combinations(best_row, strength))
    return rows


def shrink_model(settings):
    if "model.backbone.kind=timm" in settings:
        settings = (*settings, "model.backbone.name=test_resnet")
    return (*settings, "model.width=0.25", "model.depth=0.15", "model.neck.convs=1")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("index", range(len(build_covering_array(2))))
def test_every_pair_of_model_choices_trains_and_saves(train_model, index, device):
    settings = shrink_model(build_covering_array(2)[index])
    check_weights_round_trip(train_model.__wrapped__(settings, device))


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(build_covering_array(1))))
def test_every_model_choice_exports_to_onnx_with_same_outputs(index):
    rows = build_covering_array(1)
    # The choices of earlier rows are left at their defaults, which export faster.
    settings = sorted(set(rows[index]).difference(*rows[:index]))
    bundle = build_random_model(*shrink_model(settings), "data.size=128x96")
    randomize_batch_norm(bundle.network, side=192)  # at the tested size, or the logits are huge
    save_weights(bundle, WEIGHTS_PATH)
    session = import_onnxruntime().InferenceSession(yolo4.export(WEIGHTS_PATH, "onnx"))
    images = torch.rand(2, 3, 192, 224)  # a size that the export has not traced
    actual = list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))
    torch.testing.assert_close(actual, predict_all_priors(bundle, images), atol=0.02, rtol=2e-3)


@pytest.mark.parametrize("recipe", list_recipe_names())
def test_every_recipe_updates_all_convolutions(synthetic_dataset, recipe):
    overrides = ["data.size=64", "model.width=0.125", "model.depth=0.2", "train.epochs=1"]
    overrides.append("train.weights=none")
    run = yolo4.train(recipe, synthetic_dataset, overrides=overrides)
    bundle = load_weights(run.folder / "last.safetensors")
    initial_model = build_seeded_model(load_config(run.folder / "config.yaml"), len(CLASSES))
    for name, convolution in initial_model.find_hidden_convolutions().items():
        trained_weight = bundle.network.get_submodule(name).weight
        assert trained_weight.isfinite().all()
        assert not torch.equal(trained_weight, convolution.weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.cmbn=on", "train.accumulate"),
        ("train.dynamic_batch=on", "train.random_shapes"),
        ("drop.droppath=on model.backbone.kind=tiny", "residual"),
        ("model.backbone.miwrc=on model.backbone.kind=tiny", "tiny has none"),
    ],
)
def test_incompatible_options_are_rejected_with_reason(settings, message):
    with pytest.raises(yolo4.UserError, match=message):
        load_config("small", settings.split())
