"""Workloads with injected failures. The probe subprocess imports them by name."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from yolo4.probe.measurement import CandidateRun
from yolo4.probe.selection import Acceleration

EAGER_STEP_SECONDS = 0.04
SPEED_FACTORS = {"fast": 0.25, "also_fast": 0.25, "slow": 4, "costly": 0.25}


@dataclass(frozen=True)
class FakeWorkload:
    """Each acceleration's name is its behavior. Every trial is appended to `log_path`."""

    log_path: Path
    cache_key: str = "default"
    device: ClassVar = torch.device("cpu")
    tolerances: ClassVar = {"loss": 0.01}

    def run(self, candidate):
        with self.log_path.open("a") as log:
            print("+".join(candidate) or "eager", file=log)
        print("a compiler's output must not reach the result pipe", flush=True)
        loss = torch.ones(3)
        step_seconds = EAGER_STEP_SECONDS
        for name in candidate:
            if name == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if name == "error":
                raise RuntimeError("illegal memory access")
            time.sleep({"hang": 3600, "costly": 1}.get(name, 0))
            loss *= {"wrong": 1.1, "nan": torch.nan}.get(name, 1.001)
            step_seconds *= SPEED_FACTORS.get(name, 0.25)
        return CandidateRun({"loss": loss}, 0, lambda: time.sleep(step_seconds))

    def read_log(self):
        return self.log_path.read_text().split() if self.log_path.exists() else []


def make_accelerations(*names, setting="auto", expected_cost_seconds=0):
    return [Acceleration(name, setting, "", 0.5, expected_cost_seconds, 0) for name in names]
