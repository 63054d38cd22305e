"""SGD with Nesterov momentum."""

import torch
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from yolo4.optim.base import CapturableOptimizer, ParamGroup


class SGD(CapturableOptimizer):
    """`weight_decay` is an L2 penalty. It is a float, so a CUDA graph captures its value."""

    def __init__(self, params: ParamsT, lr: float, momentum: float, weight_decay: float = 0.0):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def _init_state(self, group: ParamGroup) -> None:
        for parameter in group["params"]:
            self.state[parameter] = {"momentum": torch.zeros_like(parameter)}

    def _step_group(self, group: ParamGroup) -> None:
        sgd(
            group["params"],
            [parameter.grad for parameter in group["params"]],
            self._get_state(group, "momentum"),
            fused=True,
            found_inf=self.found_inf,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            dampening=0,
            nesterov=group["momentum"] > 0,
            maximize=False,
        )
