"""The base class of optimizers whose step never synchronizes with the host."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

ParamGroup = dict[str, Any]


class CapturableOptimizer(torch.optim.Optimizer):
    """An optimizer whose step can be captured in a CUDA graph.

    `params` are (name, parameter) pairs, or groups of them. Each group's `lr` is a tensor on the
    device. All state is allocated in the constructor, and loading a state dict writes into it.
    """

    # PyTorch wraps this method in torch._dynamo.disable, whose import takes about a second.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)

    def __init__(self, params: ParamsT, defaults: dict[str, Any]):
        super().__init__(params, defaults)
        device = self.param_groups[0]["params"][0].device
        self.found_inf = torch.zeros((), device=device)  # 1 skips the step, as with GradScaler
        for group in self.param_groups:
            group["lr"] = torch.full((), group["lr"], device=device)
            self._init_state(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update every parameter from its `grad`, which must not be None."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return each parameter's state by the parameter's name. Hyperparameters are not stored."""
        return {
            name: self.state[parameter]
            for group in self.param_groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
        }

    def load_state_dict(self, state_dict: dict[str, dict[str, Tensor]]) -> None:
        destination = self.state_dict()
        if different_names := destination.keys() ^ state_dict.keys():
            raise KeyError(f"optimizer state and parameters differ in {sorted(different_names)}")
        for name, state in destination.items():
            for key, tensor in state.items():
                tensor.copy_(state_dict[name][key])

    def _get_state(self, group: ParamGroup, key: str) -> list[Any]:
        return [self.state[parameter][key] for parameter in group["params"]]

    def _init_state(self, group: ParamGroup) -> None:
        raise NotImplementedError

    def _step_group(self, group: ParamGroup) -> None:
        raise NotImplementedError
