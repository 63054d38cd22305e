"""The rank of this process, and the collectives that it shares with the other ranks."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from yolo4.device import choose_device
from yolo4.errors import UserError

T = TypeVar("T")
_CONNECTION_ERROR = re.compile("connection|broken pipe|timed out|timeout|closed", re.IGNORECASE)


class ConnectionLostError(UserError):
    """Another rank has exited or has become unreachable."""


class DistributedContext(NamedTuple):
    """This process's position in the process group, and the group's collectives.

    All ranks must call the same collectives in the same order. With one rank they are no-ops. They
    raise ConnectionLostError if another rank is gone.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def select_device(self, setting: str) -> torch.device:
        """Return this rank's device for the `device` setting, and make it the current one."""
        names = setting.split(",")
        if self.world_size > 1 and setting in ("auto", "cuda") and torch.cuda.is_available():
            names = list(map(str, range(self.local_world_size)))
        device = choose_device(names[self.local_rank % len(names)])
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        self._run_collective(dist.all_reduce, tensor)

    def start_all_reduce_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Start an asynchronous sum, and return the function that waits for it."""
        with self._translate_errors():
            work = dist.all_reduce(tensor, async_op=True)
        return lambda: self._run_collective(work.wait)

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the element-wise maximum over all ranks. It synchronizes time-based decisions."""
        tensor = torch.tensor(values, dtype=torch.float64)
        self._run_collective(dist.all_reduce, tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast_object(self, value: T) -> T:
        """Return the `value` of rank 0."""
        values = [value]
        self._run_collective(dist.broadcast_object_list, values, 0)
        return values[0]

    def all_gather_object(self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        self._run_collective(dist.all_gather_object, values, value)
        return values

    def wait_for_all_ranks(self) -> None:
        """Block until every rank has called this barrier."""
        self.all_reduce_max(0)

    def _run_collective(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.world_size > 1:
            with self._translate_errors():
                collective(*arguments)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not _CONNECTION_ERROR.search(str(error)):
                raise
            cause = str(error).splitlines()[0].rpartition("] ")[2].partition(". ")[0]
            raise ConnectionLostError(
                f"Rank {self.rank} (world size {self.world_size}) lost its connection to another "
                f"rank: {cause}. Resume from the last checkpoint with `yolo4 train --resume RUN`."
            ) from None


SINGLE_PROCESS = DistributedContext()
