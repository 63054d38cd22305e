"""The training steps with which a probe compares accelerations."""

import itertools
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from yolo4.config.loading import override_config
from yolo4.config.schema import Config
from yolo4.data.batches import BatchDataset, BatchRequest, build_batch_dataset
from yolo4.data.dataset import DatasetSplit
from yolo4.data.loader import can_render_on_gpu, iterate_batches
from yolo4.models.detection_model import DetectionModel
from yolo4.models.factory import build_seeded_model
from yolo4.probe.measurement import EAGER_CANDIDATE, Candidate, CandidateRun
from yolo4.structures.batch import Batch
from yolo4.training.resolve import resolve_step_settings
from yolo4.training.train_step import AccelerationOptions, TrainStep, build_train_step

MAX_IMAGE_COUNT = 16
# With CUDA graphs: a warm-up, a capture, a replay, and a capture for more targets.
STEP_COUNT = 4
LEARNING_RATE = 1e-5  # so low that rounding errors do not grow from step to step
# With zero BN biases, bf16 rounding alone changes yolov4's first gradient by over 100%. This bias
# keeps most units in the linear range of their activation, and that error under 25%.
BATCH_NORM_BIAS = 2.0
TOLERANCES = {
    "loss": 0.02,
    "gradients": 0.5,
    "gradient_norms": 0.1,  # of each parameter: unlike directions, rounding hardly changes them
    "update_norms": 0.1,
    "batch_norm_means": 0.05,
    "batch_norm_variances": 0.05,
    "pixels": 0.01,
}


class TrainingWorkload:
    """The run's own config and batch size on a few of its images, from seeded weights."""

    tolerances: Mapping[str, float] = TOLERANCES

    def __init__(
        self,
        config: Config,
        split: DatasetSplit,
        classes: list[str],
        device: torch.device,
        batch_size: int,
    ):
        """`batch_size` is one rank's. Clipping is off: it would hide a wrong gradient scale."""
        changes = {"train.batch": batch_size, "train.clip": 0, "train.sync_bn": False}
        self.config = override_config(
            config, changes | {"data.cache": "on", "data.cache_directory": None}
        )
        self.classes, self.device = classes, device
        labeled_indices = dict.fromkeys(split.image_indices[~split.crowd].tolist())
        self._split = split.subset(list(labeled_indices)[:MAX_IMAGE_COUNT])
        self._micro_batch_count = 1  # the eager candidate's, so that BN sees the same images

    @property
    def cache_key(self) -> object:
        config = self.config
        train_keys = {"batch", "accumulate", "cmbn", "freeze", "optimizer", "adversarial"}
        return {
            "model": config.model.model_dump(exclude={"head": {"anchors"}}),
            "loss": config.loss.model_dump(),
            "drop": config.drop.model_dump(),
            "augment": config.augment.model_dump(),
            "train": config.train.model_dump(
                include=train_keys | {"random_shapes", "dynamic_batch"}
            ),
            "shape": config.data.input_size,
            "dtype": str(resolve_step_settings(config, self.device).dtype),
        }

    def run(self, candidate: Candidate) -> CandidateRun:
        options = get_acceleration_options(candidate)
        settings = resolve_step_settings(self.config, self.device)
        train_step = build_train_step(self.config, self._build_model(), settings, self.classes)
        train_step.micro_batch_count = self._micro_batch_count
        train_step.accelerate(options)
        initial_weights = [weight.detach().clone() for weight in train_step.gradients.parameters]
        losses, gradients = [], torch.zeros_like(train_step.gradients.flat)
        for step, batches in enumerate(self._steps):
            losses.append(train_step.run(batches, step, LEARNING_RATE * (1 + step)).clone())
            gradients += train_step.gradients.flat
        if candidate == EAGER_CANDIDATE:
            self._micro_batch_count = train_step.micro_batch_count

        outputs = _summarize_training(train_step, gradients, initial_weights)
        outputs |= {"loss": torch.stack(losses), "pixels": self._render(options.kernels)}
        outputs = {name: tensor.cpu() for name, tensor in outputs.items()}
        return CandidateRun(
            outputs, STEP_COUNT, lambda: train_step.run(self._steps[0], 0, LEARNING_RATE)
        )

    @cached_property
    def _dataset(self) -> BatchDataset:
        return build_batch_dataset(self.config, self._split)

    @cached_property
    def _steps(self) -> list[list[Batch]]:
        """The batches of each step. Two distinct ones alternate, which exposes a stale input."""
        batches = list(iterate_batches(self._dataset, map(BatchRequest, range(2)), 0, self.device))
        row_count = max(batch.targets.pad_to_power_of_two().boxes.shape[1] for batch in batches)
        row_counts = [row_count] * (STEP_COUNT - 1) + [2 * row_count]
        return [
            [batch._replace(targets=batch.targets.pad_to_power_of_two(min_rows))]
            * self.config.train.accumulate
            for batch, min_rows in zip(itertools.cycle(batches), row_counts)
        ]

    def _build_model(self) -> DetectionModel:
        model = build_seeded_model(self.config, len(self.classes))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d) and module.affine:
                nn.init.constant_(module.bias, BATCH_NORM_BIAS)
        return model

    def _render(self, use_kernels: bool) -> Tensor:
        if use_kernels and can_render_on_gpu(self._dataset):
            (batch,) = iterate_batches(self._dataset, [BatchRequest(0)], 0, self.device, True)
            return batch.pixels[:MAX_IMAGE_COUNT]
        return self._steps[0][0].pixels[:MAX_IMAGE_COUNT]


def get_acceleration_options(candidate: Candidate) -> AccelerationOptions:
    return AccelerationOptions(**{key.removeprefix("train."): True for key in candidate})


@torch.no_grad()
def _summarize_training(
    train_step: TrainStep, gradients: Tensor, initial_weights: list[Tensor]
) -> dict[str, Tensor]:
    weights, state = train_step.gradients.parameters, train_step.model.state_dict()

    def concatenate_buffers(suffix: str) -> Tensor:
        buffers = (tensor for name, tensor in state.items() if name.endswith(suffix))
        return torch.cat([gradients[:0], *buffers])

    gradient_segments = gradients.split([weight.numel() for weight in weights])
    updates = torch._foreach_sub(list(weights), initial_weights)
    return {
        "gradients": gradients,
        "gradient_norms": torch.stack(torch._foreach_norm(gradient_segments)),
        "update_norms": torch.stack(torch._foreach_norm(updates)),
        "batch_norm_means": concatenate_buffers("running_mean"),
        "batch_norm_variances": concatenate_buffers("running_var"),
    }
