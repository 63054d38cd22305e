"""Adapts a user's `torch.optim.Optimizer` to the training step."""

from typing import Any

import torch

from yolo4.config.components import import_component, report_component_errors
from yolo4.optim.base import ParamGroup


class UserOptimizer:
    """It reads from the device at each step, so a CUDA graph cannot capture it."""

    def __init__(
        self,
        import_path: str,
        param_groups: list[ParamGroup],
        lr: float,
        momentum: float,
    ):
        """`momentum` sets the optimizer's `momentum` or its first beta, as OneCycleLR does."""
        self._components = [f"train.optimizer={import_path}"]
        with report_component_errors(self._components):
            self.optimizer = import_component(import_path)(param_groups, lr=lr)
        for group in self.param_groups:
            if "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            elif "momentum" in group:
                group["momentum"] = momentum
        self.found_inf = torch.zeros((), device=self.param_groups[0]["params"][0].device)

    @property
    def param_groups(self) -> list[ParamGroup]:
        return self.optimizer.param_groups

    def step(self) -> None:
        if not self.found_inf:
            with report_component_errors(self._components):
                self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
