"""One optimizer step. It never synchronizes with the host, so CUDA graphs can capture it."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from yolo4.config.schema import Config, TrainConfig
from yolo4.data.transforms.style_transfer import load_style_generator
from yolo4.device import fork_rng, set_cudnn_benchmark
from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.errors import UserError
from yolo4.kernels.cuda_graphs import CudaGraphRunner
from yolo4.log import log_warning
from yolo4.losses.detection_loss import LOSS_NAMES
from yolo4.losses.factory import build_loss
from yolo4.models.detection_model import DetectionModel
from yolo4.optim.ema import ModelEma
from yolo4.optim.factory import StepOptimizer, build_optimizer, set_hyperparameters
from yolo4.structures.batch import Batch
from yolo4.training.batch_norm import BatchNormStatsSnapshot
from yolo4.training.cmbn import convert_to_cmbn, list_cmbn_accumulators
from yolo4.training.finetune import freeze_layers
from yolo4.training.gradients import GradientBuffer
from yolo4.training.micro_batches import MicroBatch, Preprocessor
from yolo4.training.objective import Objective
from yolo4.training.regularization import RegularizedModel
from yolo4.training.resolve import StepSettings
from yolo4.training.sync_batch_norm import convert_to_sync_batch_norm
from yolo4.training.teacher import Teacher

Result = TypeVar("Result")
# Maximum number of steps that the host may queue ahead of the GPU. A larger value makes the
# wall-clock schedule inaccurate.
MAX_QUEUED_STEPS = 2
LOSS_SCALE_GROWTH = 2 ** (1 / 500)  # in fp16, at each finite step; any other step halves the scale


class AccelerationOptions(NamedTuple):
    cuda_graphs: bool = False
    kernels: bool = False  # Triton kernels for BN and rendering
    compile: bool = False
    cudnn_benchmark: bool = False


class TrainStep:
    """Losses are summed over micro-batches and ranks, and normalized once per step.

    The gradient therefore does not depend on how a batch is split: by accumulation, over devices,
    or to fit in memory.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        objective: Objective,
        optimizer: StepOptimizer,
        get_weight_decay: Callable[[int], float],
        ema: ModelEma,
        config: TrainConfig,
        seed: int,
        distributed: DistributedContext = SINGLE_PROCESS,
    ):
        self.preprocessor = preprocessor
        self.objective = objective
        self.optimizer = optimizer
        self.get_weight_decay = get_weight_decay
        self.ema = ema
        self.config = config
        self.seed = seed
        self.distributed = distributed
        self.model = objective.model.network
        self.device = preprocessor.device
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.gradients = GradientBuffer(trainable, distributed)
        self.micro_batch_count = 1  # per batch; it grows when memory runs out
        self.acceleration = AccelerationOptions()

        term_count, device = len(LOSS_NAMES), self.device
        self.running_loss_sums = torch.zeros(term_count + 1, device=device)  # terms, finite steps
        self.consecutive_nonfinite_steps = torch.zeros((), device=device)
        self.loss_scale = torch.ones((), device=device)
        self._step_sums = torch.zeros(term_count + 2, device=device)  # terms, normalizer, images
        self._batch_norm_stats = BatchNormStatsSnapshot(self.model, device)
        self._accumulators = [self._step_sums, *list_cmbn_accumulators(self.model)]
        self._queued_steps: deque[torch.cuda.Event] = deque()
        self._graph_runners: dict[str, CudaGraphRunner] = {}

    def accelerate(self, options: AccelerationOptions) -> None:
        """Enable `options`. Every rank must call it, at most once."""
        self.acceleration = options
        # NCCL allocates in its first collective, when memory must not be exhausted yet.
        self.distributed.all_reduce_sum(self._step_sums)
        if options.compile:  # the compiler fuses BN itself
            self.objective.compile()
        elif options.kernels:
            # Triton is not on every platform.
            from yolo4.training.fused_batch_norm import convert_to_fused_batch_norm

            convert_to_fused_batch_norm(self.model)

    def reset_cuda_graphs(self) -> None:
        """Release the memory of any captured graphs. The next steps capture them again."""
        self._graph_runners.clear()

    def run(self, batches: Sequence[Batch], step: int, lr: float, progress: float = 1.0) -> Tensor:
        """Train on `batches`. Return the terms of LOSS_NAMES, valid until the next step."""
        self.objective.model.set_progress(progress)
        set_hyperparameters(self.optimizer, lr, self.get_weight_decay(step))
        while not self._try_accumulate_gradients(batches, step, progress):
            self._halve_micro_batch_size(len(batches[0].color_matrices))
        self.gradients.finish_all_reduce()
        self.distributed.all_reduce_sum(self._step_sums)
        self._batch_norm_stats.average_over_ranks(self.distributed)
        loss_terms = self._call_captured(self._step_optimizer)
        self.ema.update(step)
        if self.device.type == "cuda":
            self._queued_steps.append(torch.cuda.current_stream(self.device).record_event())
            if len(self._queued_steps) > MAX_QUEUED_STEPS:
                self._queued_steps.popleft().synchronize()
        return loss_terms

    def _try_accumulate_gradients(
        self, batches: Sequence[Batch], step: int, progress: float
    ) -> bool:
        """Return False if memory runs out."""
        self.gradients.flat.zero_()
        torch._foreach_zero_(self._accumulators)
        uses_graphs = self.acceleration.cuda_graphs
        adversarial_step_size = self.config.adversarial * progress if step % 2 else 0
        remaining_images = sum(len(batch.color_matrices) for batch in batches)
        seed = hash((self.seed, step)) + self.distributed.rank  # a resumed run repeats its dropout
        with (
            suppress(torch.OutOfMemoryError),
            fork_rng(self.device, seed),
            set_cudnn_benchmark(self.acceleration.cudnn_benchmark),
        ):
            for batch in batches:
                for micro_batch in self.preprocessor.iterate_micro_batches(
                    batch, self.micro_batch_count, adversarial_step_size, pad_targets=uses_graphs
                ):
                    remaining_images -= len(micro_batch.images)
                    with self.gradients.overlap_all_reduce(not (remaining_images or uses_graphs)):
                        self._call_captured(self._forward_backward, micro_batch)
            return True
        return False

    def _call_captured(self, method: Callable[..., Result], *arguments: MicroBatch) -> Result:
        if not self.acceleration.cuda_graphs:
            return method(*arguments)
        if method.__name__ not in self._graph_runners:
            self._graph_runners[method.__name__] = CudaGraphRunner(method, self.device)
        return self._graph_runners[method.__name__](*arguments)

    def _forward_backward(self, batch: MicroBatch) -> None:
        sums, normalizer = self.objective(batch)
        self.gradients.accumulate(sums.sum() * self.loss_scale)
        image_count = normalizer.new_full((1,), len(batch.images))
        self._step_sums += torch.cat([sums.detach(), normalizer[None], image_count])

    def _step_optimizer(self) -> Tensor:
        # The image count is a floor, so that a batch of background does not outweigh the others.
        normalizer = self._step_sums[-2:].max()
        loss_terms = self._step_sums[:-2] / normalizer
        is_valid = (loss_terms.sum() + self._batch_norm_stats.flatten_stats().sum()).isfinite()
        divisor = torch.where(is_valid, normalizer * self.loss_scale, torch.nan)
        is_finite = self.gradients.unscale_and_clip(divisor, self.config.clip)
        self.optimizer.found_inf.copy_(~is_finite)
        self.optimizer.step()
        self._batch_norm_stats.commit_or_rollback(is_finite)

        increments = torch.cat([loss_terms, loss_terms.new_ones(1)])
        self.running_loss_sums += torch.where(is_finite, increments, 0)
        self.consecutive_nonfinite_steps.add_(1).mul_(~is_finite)
        if self.objective.dtype == torch.float16:
            self.loss_scale *= torch.where(is_finite, LOSS_SCALE_GROWTH, 0.5)
        return loss_terms

    def _halve_micro_batch_size(self, batch_size: int) -> None:
        if self.micro_batch_count >= batch_size or self.config.sync_bn:
            raise UserError("The GPU is out of memory. Lower train.batch or data.size.")
        self.micro_batch_count = min(2 * self.micro_batch_count, batch_size)
        log_warning(
            f"out of GPU memory: each batch is split into {self.micro_batch_count} micro-batches."
        )
        self.reset_cuda_graphs()
        self._batch_norm_stats.commit_or_rollback(False)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "ema": self.ema.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "counters": self._get_counters(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.ema.model.load_state_dict(state["ema"])
        self.optimizer.load_state_dict(state["optimizer"])
        for name, counter in self._get_counters().items():
            counter.copy_(state["counters"][name])
        self._batch_norm_stats.commit_or_rollback(True)

    def _get_counters(self) -> dict[str, Tensor]:
        return {
            "running_loss_sums": self.running_loss_sums,
            "consecutive_nonfinite_steps": self.consecutive_nonfinite_steps,
            "loss_scale": self.loss_scale,
        }


def build_train_step(
    config: Config,
    model: DetectionModel,
    settings: StepSettings,
    classes: Sequence[str] = (),
    distributed: DistributedContext = SINGLE_PROCESS,
) -> TrainStep:
    """Freeze `model`, move it to its device, and build the step that trains it.

    Args:
        settings: The result of `resolve_step_settings` for `config`.
        classes: The data's class names. Only a teacher needs them.
    """
    train = config.train
    device, dtype = settings.device, settings.dtype
    freeze_layers(model, settings.freeze)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    ema = ModelEma(model, train.ema)  # it copies the model, so it precedes the BN conversions
    if train.cmbn:
        convert_to_cmbn(model)
    elif train.sync_bn and distributed.world_size > 1:
        convert_to_sync_batch_norm(model, device, distributed)

    style_generator, teacher = None, None
    if config.augment.enabled and config.augment.style:
        style_generator = load_style_generator(config.augment.style).to(device)
    if config.loss.teacher:
        teacher = Teacher(config.loss.teacher, list(classes), device, dtype)
    return TrainStep(
        Preprocessor(device, dtype, ema.model, style_generator, teacher),
        Objective(
            RegularizedModel(model, config.drop).to(device),
            build_loss(config.loss, model.head),
            dtype,
        ),
        build_optimizer(model, settings.optimizer),
        settings.optimizer.get_weight_decay,
        ema,
        train,
        config.seed,
        distributed,
    )
