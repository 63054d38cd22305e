"""One of two ranks under torchrun. It compares their step and validation with a single process."""

import sys

import torch

from tests.helpers import FAST_OVERRIDES, build_batches, load_config_with_anchors
from yolo4.config.schema import DataConfig
from yolo4.data.batches import BatchRequest
from yolo4.data.image_cache import ImageCache
from yolo4.data.load import load_dataset
from yolo4.distributed.context import SINGLE_PROCESS
from yolo4.distributed.process_group import init_distributed
from yolo4.evaluation.evaluator import evaluate_split
from yolo4.models.factory import build_seeded_model
from yolo4.serialization.load import load_torch_model
from yolo4.training.resolve import resolve_step_settings
from yolo4.training.train_step import build_train_step

# Plain SGD, on a batch that two ranks cannot split evenly.
OVERRIDES = ["train.batch=5", "train.optimizer=sgd", "train.clip=0", "train.precision=fp32"]
TOLERANCES = {"cpu": 1e-4, "cuda": 1e-3}  # cuDNN selects its kernels by the batch size


def run_one_step(data, device, distributed, sync_bn):
    """Return the loss terms and the change of every tensor. Without `sync_bn`, BN is frozen."""
    config = load_config_with_anchors(*FAST_OVERRIDES, *OVERRIDES, f"train.sync_bn={sync_bn}")
    batch = build_batches(config, data, distributed).build_batch(BatchRequest(3))
    model = build_seeded_model(config, 3).train(sync_bn)
    settings = resolve_step_settings(config, device)
    train_step = build_train_step(config, model, settings, distributed=distributed)
    uses_torch_sync_bn = any(isinstance(each, torch.nn.SyncBatchNorm) for each in model.modules())
    assert uses_torch_sync_bn == (sync_bn and device.type == "cuda" and distributed.world_size > 1)
    initial_state = flatten_state(model)
    loss_terms = train_step.run([batch], 0, 1.0)
    return loss_terms, flatten_state(model) - initial_state


def flatten_state(model):
    tensors = model.state_dict().values()
    return torch.cat([tensor.flatten() for tensor in tensors if tensor.is_floating_point()])


def main(run_directory, device_type):
    torch.backends.cudnn.allow_tf32 = False
    data = f"{run_directory}/data"
    with init_distributed() as distributed:
        assert distributed.world_size == 2
        device = distributed.select_device(device_type)
        for sync_bn in (False, True):
            expected_outputs = run_one_step(data, device, SINGLE_PROCESS, sync_bn)
            outputs = run_one_step(data, device, distributed, sync_bn)
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                relative_error = float((actual - expected).norm() / expected.norm())
                assert relative_error < TOLERANCES[device_type], (sync_bn, relative_error)

        dataset, model = load_dataset(data), load_torch_model(run_directory)  # it runs on the CPU
        images = ImageCache(dataset.get_split("val").subset(range(33)), DataConfig(size=160))
        expected_metrics = evaluate_split(model, images, dataset.classes).metrics
        metrics = evaluate_split(model, images, dataset.classes, distributed=distributed).metrics
        assert metrics == expected_metrics and metrics["images"] == 33


if __name__ == "__main__":
    main(*sys.argv[1:])
