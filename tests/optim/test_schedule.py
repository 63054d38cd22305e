import math

import pytest

from yolo4.optim.schedule import ScheduleSettings, TrainingSchedule

SETTINGS = ScheduleSettings(
    step_count=100,
    time_limit_seconds=math.inf,
    image_count=100,
    images_per_step=8,
    lr_decay="linear",
    warmup_fraction=0.05,
)


class FakeClock:
    seconds = 0.0

    def monotonic(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr("yolo4.optim.schedule.time", fake_clock)
    return fake_clock


def list_lr_factors(clock, get_step_seconds, reserved_seconds=0, **changes):
    schedule = TrainingSchedule(SETTINGS._replace(**changes), start_time=0)
    lr_factors = []
    while not schedule.is_finished:
        lr_factors.append(schedule.get_lr_factor())
        clock.seconds += get_step_seconds(schedule.step)
        schedule.advance(reserved_seconds)
    return lr_factors


@pytest.mark.parametrize("time_limit_seconds", [math.inf, 3600])
def test_step_count_ends_a_run_within_its_time_limit(clock, time_limit_seconds):
    changes = {"step_count": 38, "time_limit_seconds": time_limit_seconds}
    assert len(list_lr_factors(clock, lambda step: 0.1, **changes)) == 38


@pytest.mark.parametrize("step_count", [math.inf, 12_500])
@pytest.mark.parametrize(
    "get_step_seconds",
    [lambda step: 0.1, lambda step: 30 if step == 0 else 0.1, lambda step: 0.05 + step / 2000],
)
def test_time_limited_run_ends_on_time_after_warmup_and_decay(clock, get_step_seconds, step_count):
    clock.seconds = 4  # start-up counts
    lr_factors = list_lr_factors(
        clock, get_step_seconds, reserved_seconds=2, time_limit_seconds=60, step_count=step_count
    )
    assert clock.seconds == pytest.approx(58, abs=0.3)
    assert lr_factors[1] < 0.1 and max(lr_factors) > 0.9 and lr_factors[-1] < 0.02


@pytest.mark.parametrize(
    ("lr_decay", "expected"),
    [
        ("cosine", [0.01 + 0.495 * (1 + math.cos(math.pi * p)) for p in (0.25, 0.85, 0.95)]),
        ("linear", [1 - 0.99 * p for p in (0.25, 0.85, 0.95)]),
        ("step", [1, 0.1, 0.01]),
    ],
)
def test_lr_decay_follows_its_formula(clock, lr_decay, expected):
    lr_factors = list_lr_factors(clock, lambda step: 1, lr_decay=lr_decay)
    assert [lr_factors[step] for step in (25, 85, 95)] == pytest.approx(expected)
