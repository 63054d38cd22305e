"""The kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy

import pytest
import torch

from tests.helpers import FAST_OVERRIDES, load_config_with_anchors, make_augment_config
from yolo4.config.schema import DataConfig, TrainConfig
from yolo4.data.batches import BatchDataset, BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.load import load_dataset
from yolo4.data.loader import iterate_batches
from yolo4.data.synthetic import generate_shapes
from yolo4.data.transforms import gpu_render
from yolo4.data.transforms.gpu_render import GpuRenderer
from yolo4.models.layers.conv import ConvNormAct
from yolo4.probe.measurement import compute_relative_error
from yolo4.training.workload import TrainingWorkload

pytest.importorskip("triton")
from yolo4.training.fused_batch_norm import convert_to_fused_batch_norm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("activation", "channels", "is_sliced"),
    [
        ("mish", 48, True),
        ("silu", 32, False),
        ("leaky", 7, True),
        ("hard_swish", 16, False),
    ],
)
def test_fused_batch_norm_equals_torch_in_float64(activation, channels, is_sliced):
    torch.manual_seed(0)
    fused = ConvNormAct(1, channels, 1, activation).to(DEVICE)
    fused.conv = torch.nn.Identity()
    fused.norm.weight.data.uniform_(-8, 8)
    fused.norm.bias.data.normal_()
    reference = copy.deepcopy(fused).double()
    convert_to_fused_batch_norm(fused)
    assert type(fused.norm) is not type(reference.norm)

    def make_channels_last(channel_count):
        return torch.randn(3, 9, 11, channel_count, device=DEVICE).permute(0, 3, 1, 2)

    x = make_channels_last(channels) + 100  # a large mean tests the variance
    grad_output = make_channels_last(2 * channels)[:, channels:]
    if not is_sliced:
        grad_output = grad_output.contiguous()
    results = []
    for layer, dtype in ((fused, torch.float32), (reference, torch.float64)):
        leaf = x.to(dtype).requires_grad_()
        y = layer(leaf)
        gradients = torch.autograd.grad(y, [leaf, *layer.parameters()], grad_output.to(dtype))
        results.append([y, *gradients, layer.norm.running_mean, layer.norm.running_var])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


MOSAIC_SETTINGS = {"mosaic": 1, "scale": 0.5, "flip": 0.5, "translate": 0.2}
MIXING_SETTINGS = {
    "mosaic": 0.5,
    "mixup": 0.7,
    "cutmix": 0.7,
    "cutout": 0.7,
    "rotate": 30,
    "crop": 0.2,
}


@pytest.mark.parametrize(
    ("settings", "cache"),
    [
        (MOSAIC_SETTINGS, "on"),
        pytest.param(MOSAIC_SETTINGS, "off", marks=pytest.mark.slow),
        pytest.param(MIXING_SETTINGS, "on", marks=pytest.mark.slow),
        pytest.param(MIXING_SETTINGS, "off", marks=pytest.mark.slow),
    ],
)
def test_gpu_rendering_equals_opencv(synthetic_dataset, settings, cache):
    is_cuda = DEVICE.type == "cuda"
    config = DataConfig(size=(192, 64) if is_cuda else 64, cache=cache)
    images = ImageCache(load_dataset(synthetic_dataset).get_split("train"), config)
    dataset = BatchDataset(
        images, make_augment_config(**settings), TrainConfig(batch=32 if is_cuda else 1), 0
    )
    expected = dataset.build_batch(BatchRequest(3))
    (actual,) = iterate_batches(dataset, [BatchRequest(3)], 0, DEVICE, render_on_gpu=True)
    assert_pixels_match(actual, expected)
    torch.testing.assert_close(actual.targets, expected.targets)
    torch.testing.assert_close(actual.color_matrices, expected.color_matrices)


def test_gpu_pool_uploads_each_image_once_and_evicts_the_oldest(tmp_path, monkeypatch):
    """Check the kernel's input for every batch, and its output for the last."""
    monkeypatch.setattr(gpu_render, "MAX_MEMORY_FRACTION", 0)
    split = load_dataset(generate_shapes(tmp_path, 80)).get_split("train")
    images = ImageCache(split, DataConfig(size=64, cache="off"))
    dataset = BatchDataset(images, make_augment_config(mosaic=1), TrainConfig(batch=1), 0)
    uploaded_positions = []

    def get_image(position, index):
        uploaded_positions.append(position)
        return dataset.get_image(position, index)

    renderer = GpuRenderer(get_image, lambda x: x.to(DEVICE), images.byte_counts, 34, DEVICE)
    for index in range(60):
        batch = dataset.build_batch(BatchRequest(index, render_on_gpu=True))
        keys = batch.tile_params.image_keys.tolist()
        resident = renderer._images[renderer._load_images(keys)].cpu()
        assert [row.numpy().tobytes() for row in resident] == [images[i].tobytes() for _, i in keys]
    assert len(renderer._images) == 34 < len(uploaded_positions) == len(set(uploaded_positions))
    actual = batch._replace(pixels=renderer.render(batch.tile_params))
    assert_pixels_match(actual, dataset.build_batch(BatchRequest(59)))


def assert_pixels_match(actual, expected):
    error = (actual.pixels.cpu().int() - expected.pixels).abs().float()
    assert error.max() <= 4 and error.mean() < 0.2  # OpenCV 4 rounds positions to 1/32 of a pixel


@pytest.mark.slow
def test_probe_accepts_the_kernels(synthetic_dataset):
    model = ["model.backbone.kind=tiny", "model.neck.kind=none", "model.neck.context=none"]
    config = load_config_with_anchors(
        *FAST_OVERRIDES, *model, "model.width=0.0625", "train.precision=fp32"
    )
    dataset = load_dataset(synthetic_dataset)
    workload = TrainingWorkload(config, dataset.get_split("train"), dataset.classes, DEVICE, 1)
    expected, actual = (workload.run(candidate).outputs for candidate in ((), ("train.kernels",)))
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
    assert all(errors[name] < tolerance for name, tolerance in workload.tolerances.items())
    assert errors["gradients"] > 0
