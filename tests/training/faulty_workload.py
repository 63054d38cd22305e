"""Real training steps with an injected fault. The probe subprocess imports this module."""

import os
import signal
import time
from unittest import mock

import torch

from yolo4.training.objective import Objective
from yolo4.training.workload import TrainingWorkload

FAULT_ENV = "YOLO4_TEST_FAULT"


def inject_fault(objective):
    """Inject the fault that FAULT_ENV names. This function replaces Objective.compile."""
    model = objective.model.network
    first_inputs = []

    def reuse_first_input(_, inputs):
        first_inputs.append(inputs)
        return first_inputs[0]

    match os.environ[FAULT_ENV]:
        case "gradient_scale":
            for parameter in model.parameters():
                parameter.register_hook(lambda gradient: 1.3 * gradient)
        case "gradient_order":
            for parameter in model.parameters():
                parameter.register_hook(lambda gradient: gradient.flip(0))
        case "batch_norm":
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 0.05
        case "stale_input":
            objective.model.register_forward_pre_hook(reuse_first_input)
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            time.sleep(3600)
        case "slow":
            objective.model.register_forward_pre_hook(lambda *_: time.sleep(0.5))


class FaultyWorkload(TrainingWorkload):
    def run(self, candidate):
        with mock.patch.object(Objective, "compile", inject_fault):
            return super().run(candidate)
