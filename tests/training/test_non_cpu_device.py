"""The default GPU path on the `meta` device, where a CPU tensor or a host read is an error."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import yolo4
from tests.helpers import FAST_OVERRIDES, build_batches, load_config_with_anchors
from tests.training.helpers import CPU, build_seeded_step, mark_slow
from yolo4.data.batches import BatchRequest
from yolo4.data.loader import iterate_batches
from yolo4.serialization.checkpoint import load_checkpoint, save_checkpoint
from yolo4.training import micro_batches, objective

META = torch.device("meta")
aten = torch.ops.aten
FUSED_OPTIMIZERS = {aten._fused_adamw_, aten._fused_sgd_}


class MixedDeviceError(AssertionError):
    pass


class StrictDeviceMode(TorchDispatchMode):
    """Many meta kernels skip the device check of their CUDA counterparts, so this mode adds it."""

    def __init__(self):
        super().__init__()
        self.device_operators = set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            self.device_operators.add(operator.overloadpacket)
            if operator is not aten.copy_.default and any(tensor.is_cpu for tensor in tensors):
                raise MixedDeviceError(f"{operator} received a CPU tensor")
            if operator.overloadpacket in FUSED_OPTIMIZERS:  # they have no meta kernels
                return None
        return operator(*args, **kwargs or {})


class MetaAutocast(torch.overrides.TorchFunctionMode):
    def __init__(self, dtype):
        self.dtype = dtype

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.conv2d:
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.dtype), args)
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _emulate_missing_meta_features(monkeypatch):
    """The meta device has neither generators nor autocast."""

    class MetaGenerator(torch.Generator):
        def __new__(cls, device="cpu"):
            assert device in (META, "cpu")
            return super().__new__(cls)

    monkeypatch.setattr(torch, "Generator", MetaGenerator)
    for module in (micro_batches, objective):
        monkeypatch.setattr(module, "enable_autocast", lambda _, dtype: MetaAutocast(dtype))


def build_step(overrides, device=META):
    config = load_config_with_anchors(*FAST_OVERRIDES, "train.precision=fp32", *overrides)
    return config, build_seeded_step(config, device)


def run_two_steps(config, train_step, data):
    accumulate = config.train.accumulate
    requests = map(BatchRequest, range(2 * accumulate))
    with StrictDeviceMode() as mode:
        batches = iterate_batches(build_batches(config, data), requests, 0, META)
        for step in range(2):  # self-adversarial training runs in odd steps
            loss_terms = train_step.run([next(batches) for _ in range(accumulate)], step, 0.01)
    assert loss_terms.is_meta and aten.convolution_backward in mode.device_operators
    return mode.device_operators


@pytest.mark.parametrize(
    "overrides",
    [
        "train.optimizer=muon",
        "train.optimizer=adamw train.accumulate=2 train.cmbn=on loss.assign.kind=size_ratio",
        "train.optimizer=sgd train.precision=fp16 loss.assign.kind=iou_threshold loss.per=image",
        *mark_slow(
            "drop.dropblock=on drop.droppath=on drop.dropconnect=on drop.dropout=on loss.box=mse",
            "train.adversarial=on augment.noise=0.1 loss.ohem=on loss.focal=on augment.mixup=on",
            "model.head.uncertainty=kl model.neck.context=grid_spp model.neck.attention=cbam",
            "model.backbone.kind=timm model.backbone.name=test_resnet model.neck.kind=bifpn",
        ),
    ],
)
def test_step_uses_only_device_tensors(synthetic_dataset, overrides):
    operators = run_two_steps(*build_step(overrides.split()), synthetic_dataset)
    assert {aten.baddbmm, aten._foreach_lerp_} <= operators  # color jitter, and the EMA
    assert operators & FUSED_OPTIMIZERS


@pytest.mark.slow
def test_teacher_and_style_generator_use_only_device_tensors(synthetic_dataset, trained_run):
    style = yolo4.stylize(
        synthetic_dataset, synthetic_dataset / "val/images", steps=1, overrides=["device=cpu"]
    )
    overrides = [
        f"loss.teacher={trained_run.folder}",
        f"augment.style={style}",
        "augment.style_share=1",
    ]
    operators = run_two_steps(*build_step(overrides), synthetic_dataset)
    assert {aten.binary_cross_entropy, aten.pixel_shuffle} <= operators


@pytest.mark.parametrize("optimizer", ["muon", *mark_slow("adamw", "sgd")])
def test_restored_checkpoint_leaves_no_state_on_the_cpu(synthetic_dataset, optimizer, tmp_path):
    overrides = [f"train.optimizer={optimizer}"]
    save_checkpoint(tmp_path, build_step(overrides, CPU)[1].state_dict())
    config, train_step = build_step(overrides)
    with StrictDeviceMode(), pytest.warns(UserWarning, match="to a meta parameter"):
        train_step.load_state_dict(load_checkpoint(tmp_path))
    assert all(tensor.is_meta for tensor in tree_leaves(train_step.state_dict()))
    run_two_steps(config, train_step, synthetic_dataset)


def inject_into_loss_scale(train_step):
    train_step.loss_scale = torch.ones(())


def inject_into_model(train_step):
    convolution = train_step.model.head.levels[0].predict
    convolution.register_forward_hook(lambda _, __, logits: logits + torch.zeros(logits.shape[-1]))


def inject_into_optimizer_state(train_step):
    state = train_step.optimizer.state_dict()["head.levels.0.predict.bias"]
    state["step"] = torch.zeros(())


def inject_into_ema(train_step):
    train_step.ema._averages[0] = torch.zeros(train_step.ema._averages[0].shape)


@pytest.mark.parametrize(
    "inject",
    [inject_into_loss_scale, inject_into_model, inject_into_optimizer_state, inject_into_ema],
)
def test_injected_cpu_tensor_is_detected(synthetic_dataset, inject):
    config, train_step = build_step([])
    inject(train_step)
    with pytest.raises(MixedDeviceError):
        run_two_steps(config, train_step, synthetic_dataset)
