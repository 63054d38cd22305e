"""The gradients of one step: their accumulation, their sum over ranks, and clipping."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from yolo4.distributed.context import SINGLE_PROCESS, DistributedContext
from yolo4.optim.flat import allocate_flat_buffer

MAX_BUCKET_SIZE = 25 * 2**20 // 4  # elements: DistributedDataParallel's 25 MiB of float32
MIN_BUCKET_COUNT = 4


class GradientBuffer:
    """Makes the `grad` of each of `parameters`, given in forward order, a view of `flat`."""

    def __init__(
        self, parameters: Sequence[Tensor], distributed: DistributedContext = SINGLE_PROCESS
    ):
        self.parameters = parameters
        self.flat, self._views = allocate_flat_buffer(parameters)
        for parameter, view in zip(parameters, self._views, strict=True):
            parameter.grad = view
        self._reducer = None
        if distributed.world_size > 1:
            self._reducer = BucketReducer(parameters, self.flat, distributed)

    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of `loss`. `loss.backward()` would launch one addition per parameter."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        torch._foreach_add_(self._views, gradients)

    @contextmanager
    def overlap_all_reduce(self, enabled: bool) -> Iterator[None]:
        """Start the all-reduce during the backward pass inside, which must be the step's last."""
        if self._reducer:
            self._reducer.set_overlap(enabled)
        try:
            yield
        finally:
            if self._reducer:
                self._reducer.set_overlap(False)

    def finish_all_reduce(self) -> None:
        if self._reducer:
            self._reducer.finish()

    def unscale_and_clip(self, divisor: Tensor, max_norm: float) -> Tensor:
        """Return whether the gradient is finite, and zero it if not. `max_norm` 0 is no limit."""
        norm = self.flat.dot(self.flat).sqrt() / divisor
        is_finite = norm.isfinite()
        clip_factor = ((max_norm or math.inf) / (norm + 1e-6)).clamp(max=1)
        self.flat.mul_(torch.where(is_finite, clip_factor / divisor, 0)).nan_to_num_(0)
        return is_finite


class BucketReducer:
    """Sums `accumulated` over ranks in buckets, each as soon as the backward pass completes it.

    Unlike DistributedDataParallel, it lets one rank repeat a backward pass that ran out of memory.
    The sums go into a separate buffer, and each bucket starts once per step, in a fixed order.
    """

    def __init__(
        self, parameters: Sequence[Tensor], accumulated: Tensor, distributed: DistributedContext
    ):
        self._accumulated, self._distributed = accumulated, distributed
        self._reduced, self._views = allocate_flat_buffer(parameters)
        self._offsets = [view.storage_offset() for view in self._views] + [len(accumulated)]
        self._buckets = self._split_into_buckets()
        self._is_overlapping = False
        self._gradients: dict[int, Tensor] = {}  # of the running backward pass, by parameter index
        self._waits: list[Callable[[], None]] = []  # one for each started bucket
        for index, parameter in enumerate(parameters):
            parameter.register_hook(partial(self._on_gradient, index))

    def set_overlap(self, enabled: bool) -> None:
        self._is_overlapping = enabled
        self._gradients.clear()

    def finish(self) -> None:
        for bucket in self._buckets[len(self._waits) :]:
            elements = self._get_elements(bucket)
            self._start(self._reduced[elements].copy_(self._accumulated[elements]))
        for wait in self._waits:
            wait()
        self._waits.clear()
        self._accumulated.copy_(self._reduced)

    def _on_gradient(self, index: int, gradient: Tensor) -> None:
        if not self._is_overlapping:
            return
        self._gradients[index] = gradient
        for bucket in self._buckets[len(self._waits) :]:
            if not all(index in self._gradients for index in bucket):
                break
            views = self._views[bucket.start : bucket.stop]
            torch._foreach_copy_(views, [self._gradients[index] for index in bucket])
            elements = self._get_elements(bucket)
            self._start(self._reduced[elements].add_(self._accumulated[elements]))

    def _start(self, tensor: Tensor) -> None:
        self._waits.append(self._distributed.start_all_reduce_sum(tensor))

    def _get_elements(self, bucket: range) -> slice:
        return slice(self._offsets[bucket.start], self._offsets[bucket.stop])

    def _split_into_buckets(self) -> list[range]:
        """Return ranges of parameter indices, in backward order."""
        bucket_size = min(MAX_BUCKET_SIZE, len(self._accumulated) // MIN_BUCKET_COUNT)
        buckets, stop = [], len(self._views)
        for start in reversed(range(stop)):
            if start == 0 or self._offsets[stop] - self._offsets[start] >= bucket_size:
                buckets.append(range(start, stop))
                stop = start
        return buckets
