import pytest
import torch
from torch import nn

from tests.helpers import build_random_model, load_config_with_anchors
from yolo4.data.load import load_dataset
from yolo4.studies.profiling import BASE_MEMORY_BYTES, count_gflops, estimate_memory_bytes


def count_flops_with_hooks(model, width, height):
    """Darknet's formula: two operations per weight of a filter, for each output element."""
    counts = []
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(
                lambda layer, _, output: counts.append(2 * output.numel() * layer.weight[0].numel())
            )
    with torch.no_grad():
        model(torch.zeros(1, 3, height, width))
    return sum(counts)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("small", ["model.neck.attention=se"]),
        ("small", ["model.backbone.kind=cspresnext", "model.neck.context=aspp"]),
        ("yolov4-tiny", []),
    ],
    ids=["squeeze-excite", "grouped and dilated", "yolov4-tiny"],
)
def test_flop_count_equals_the_darknet_formula(recipe, overrides):
    model = build_random_model("model.width=0.25", *overrides, recipe=recipe).network
    assert count_gflops(model, (96, 64)) == count_flops_with_hooks(model, 96, 64) / 1e9


def test_memory_estimate_is_linear_in_the_batch_size(synthetic_dataset):
    dataset = load_dataset(synthetic_dataset)
    configs = [
        load_config_with_anchors("model.width=0.25", f"train.batch={size}") for size in (2, 4, 6)
    ]
    small, medium, large = [estimate_memory_bytes(config, dataset) for config in configs]
    assert BASE_MEMORY_BYTES < small < medium
    assert large - medium == pytest.approx(medium - small)
