from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import yolo4
from tests.helpers import build_batches, build_random_model, load_config_with_anchors
from tests.training.helpers import CPU, build_seeded_step, mark_slow
from yolo4.data.batches import BatchRequest
from yolo4.data.transforms.device_transforms import prepare_inputs
from yolo4.inference.detector import Detector
from yolo4.losses.factory import build_loss
from yolo4.models.factory import build_seeded_model
from yolo4.training.train_step import AccelerationOptions

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def flatten_parameters(model):
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def build_accelerated_step(config, device, options):
    train_step = build_seeded_step(config, device)
    train_step.accelerate(options)
    return train_step


@pytest.mark.parametrize("kind", ["dynamic", "best_anchor", "iou_threshold", "size_ratio"])
def test_target_padding_does_not_change_the_loss(synthetic_dataset, kind):
    config = load_config_with_anchors("data.size=64", f"loss.assign.kind={kind}")
    model = build_seeded_model(config, 3)
    batch = build_batches(config, synthetic_dataset).build_batch(BatchRequest(0))
    images, targets = prepare_inputs(batch, CPU, torch.float32)
    padded_targets = targets.pad_to_power_of_two()
    assert padded_targets.boxes.shape[1] == 32 > targets.boxes.shape[1]
    outputs = model(images)
    grid = model.head.build_grid((64, 64), CPU)
    loss = build_loss(config.loss, model.head)
    torch.testing.assert_close(loss(outputs, padded_targets, grid), loss(outputs, targets, grid))


all_techniques = pytest.mark.parametrize(
    "overrides",
    [
        "train.optimizer=muon",
        "train.optimizer=adamw train.accumulate=2 train.cmbn=on",
        "train.optimizer=sgd drop.dropblock=on drop.droppath=on drop.dropconnect=on",
        "train.adversarial=on augment.noise=0.1 loss.ohem=on loss.focal=on",
        "loss.assign.kind=iou_threshold model.head.uncertainty=kl model.neck.context=grid_spp",
        *mark_slow("model.backbone.kind=timm model.neck.kind=bifpn model.neck.attention=cbam"),
    ],
)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        leaves = tree_leaves([arguments, keywords])
        if operator.namespace != "profiler":  # torch.optim's annotations launch nothing
            self.calls.append((str(operator), [repr(getattr(x, "shape", x)) for x in leaves]))
        return operator(*arguments, **keywords or {})


@all_techniques
def test_each_step_dispatches_the_same_operators_without_host_reads(
    synthetic_dataset, overrides, monkeypatch
):
    """CUDA graph capture requires it, and checking it needs no GPU."""
    recordings = []

    def build_recording_runner(function, _):
        def run_and_record(*tensors):
            with OpRecorder() as recorder:
                result = function(*tensors)
            recordings[-1] += recorder.calls
            return result

        return run_and_record

    monkeypatch.setattr("yolo4.training.train_step.CudaGraphRunner", build_recording_runner)
    config = load_config_with_anchors("data.size=64", "train.batch=2", *overrides.split())
    batches = build_batches(config, synthetic_dataset)
    count = config.train.accumulate
    train_step = build_accelerated_step(config, CPU, AccelerationOptions(cuda_graphs=True))
    for step in range(3):
        recordings.append([])
        step_batches = [batches.build_batch(BatchRequest(step * count + i)) for i in range(count)]
        train_step.run(step_batches, 1000 * step + step, 1e-3 * (1 + step), step / 3)
    assert recordings[1] == recordings[2] != []
    operators = {name.split(".")[1] for name, _ in recordings[2]}
    assert not operators & {"_local_scalar_dense", "nonzero", "equal", "lift_fresh", "unique_dim"}


@needs_cuda
@all_techniques
def test_replayed_steps_equal_eager_steps(synthetic_dataset, overrides, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    config = load_config_with_anchors("data.size=64", "train.precision=fp32", *overrides.split())
    batches = build_batches(config, synthetic_dataset)
    count = config.train.accumulate
    updates = []
    for acceleration in (AccelerationOptions(), AccelerationOptions(cuda_graphs=True)):
        train_step = build_accelerated_step(config, torch.device("cuda", 0), acceleration)
        initial_parameters = flatten_parameters(train_step.ema.model)
        for step in range(5):
            step_batches = [
                batches.build_batch(BatchRequest(step * count + i)) for i in range(count)
            ]
            train_step.run(step_batches, step, 1e-5 * (1 + step), step / 5)
        updates.append(flatten_parameters(train_step.ema.model) - initial_parameters)
    eager_update, replayed_update = updates
    assert (replayed_update - eager_update).norm() < 0.05 * eager_update.norm()


@needs_cuda
def test_out_of_memory_splits_the_batch(synthetic_dataset):
    config = load_config_with_anchors("data.size=640", "train.batch=64", "train.precision=fp32")
    device = torch.device("cuda", 0)
    batch = build_batches(config, synthetic_dataset).build_batch(BatchRequest(0))
    train_step = build_accelerated_step(config, device, AccelerationOptions(cuda_graphs=True))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        losses = [train_step.run([batch], step, 1e-3).sum().item() for step in range(8)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert train_step.micro_batch_count > 1 and losses[-1] < losses[0]


@needs_cuda
def test_replayed_detector_is_thread_safe():
    detector = Detector(
        build_random_model("data.size=96", "device=cuda", "inference.cuda_graphs=on"), 0.001
    )
    images = np.random.default_rng(0).integers(256, size=(4, 96, 96, 3), dtype=np.uint8)
    expected = [detector.predict(image)[0].scores.tolist() for image in images]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: detector.predict(images[i % 4])[0], range(40)))
    assert [detections.scores.tolist() for detections in results] == expected * 10
    assert expected[0] != expected[1]


def test_kernels_cannot_be_forced_on_a_cpu():
    with pytest.raises(yolo4.UserError, match=r"train\.kernels=on needs a CUDA GPU"):
        yolo4.train("demo", overrides=["device=cpu", "train.kernels=on", "data.generate=10"])
