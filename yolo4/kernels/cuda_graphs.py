"""CUDA graphs: thousands of small kernel launches are captured once, and replayed as one."""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Result = TypeVar("Result")
MAX_GRAPHS = 16  # each holds a copy of its inputs; further shapes run eagerly
_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time in a process


class CapturedGraph(NamedTuple, Generic[Result]):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    result: Result


class CudaGraphRunner(Generic[Result]):
    """Replays `function`, which must not synchronize with the host.

    Arguments are tensors, None, and tuples of them. A result is valid until the next call.

    The first `warmup_calls` calls for each shape of the first tensor run eagerly, because cuDNN and
    Triton cannot autotune during capture. New shapes of other tensors are captured immediately: an
    eager call would need the activations' memory a second time, outside the graphs' pool.
    """

    def __init__(
        self, function: Callable[..., Result], device: torch.device, warmup_calls: int = 1
    ):
        self._function = function
        self._device = device
        self._warmup_calls = warmup_calls
        self._call_counts: Counter[tuple[torch.Size, ...]] = Counter()
        self._graphs: dict[tuple[torch.Size, ...], CapturedGraph[Result]] = {}
        # The graphs may share a pool in any order, since none reads what another has allocated.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, *arguments: Any) -> Result:
        tensors = _list_tensors(arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            if len(self._graphs) == MAX_GRAPHS:
                return self._function(*arguments)
            self._call_counts[shapes[:1]] += 1
            if self._call_counts[shapes[:1]] <= self._warmup_calls:
                return self._warm_up(arguments)
            self._graphs[shapes] = self._capture(arguments)
        graph, static_inputs, result = self._graphs[shapes]
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return result

    def _warm_up(self, arguments: tuple[Any, ...]) -> Result:
        """Run on the capture stream, so that its cuBLAS workspace is allocated outside a graph."""
        current_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self._stream):
                return self._function(*arguments)
        finally:
            current_stream.wait_stream(self._stream)

    def _capture(self, arguments: tuple[Any, ...]) -> CapturedGraph[Result]:
        graph = torch.cuda.CUDAGraph()
        static_arguments = tree_map_only(Tensor, torch.empty_like, arguments)
        # thread_local: the loader's thread may pin memory during the capture.
        with (
            _CAPTURE_LOCK,
            _disable_garbage_collection(),
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            result = self._function(*static_arguments)
        return CapturedGraph(graph, _list_tensors(static_arguments), result)


def _list_tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Pause the collector, since destroying an old graph would invalidate a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
