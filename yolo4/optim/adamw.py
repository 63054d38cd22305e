"""AdamW (Loshchilov and Hutter 2019)."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from yolo4.optim.base import CapturableOptimizer, ParamGroup

BETA2, EPS = 0.99, 1e-8


class AdamW(CapturableOptimizer):
    """`momentum` is β₁. A `weight_decay` that follows a schedule must be a tensor on the device."""

    def __init__(
        self, params: ParamsT, lr: float, momentum: float, weight_decay: float | Tensor = 0.0
    ):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _init_state(self, group: ParamGroup) -> None:
        for parameter in group["params"]:
            self.state[parameter] = {
                "momentum": torch.zeros_like(parameter),
                "variance": torch.zeros_like(parameter),
                "step": parameter.new_zeros(()),
            }

    def _step_group(self, group: ParamGroup) -> None:
        self._decay_weights(group)
        adamw(
            group["params"],
            [parameter.grad for parameter in group["params"]],
            self._get_state(group, "momentum"),
            self._get_state(group, "variance"),
            [],
            self._get_state(group, "step"),
            fused=True,
            found_inf=self.found_inf,
            lr=group["lr"],
            weight_decay=0,
            beta1=group["momentum"],
            beta2=BETA2,
            eps=EPS,
            amsgrad=False,
            maximize=False,
        )

    def _decay_weights(self, group: ParamGroup) -> None:
        weight_decay = group["weight_decay"]
        if isinstance(weight_decay, Tensor) or weight_decay:
            lr = group["lr"] * (1 - self.found_inf)
            torch._foreach_mul_(group["params"], 1 - lr * weight_decay)
