import io
import sys
import time

import pytest

from dcmil_jax.runtime import progress
from dcmil_jax.runtime.progress import create_progress_bar, track_stages
from dcmil_jax.runtime.remaining_time import RemainingTime, Stage, format_duration

STAGES = [
    Stage(name="Tiling", work="", seconds=10),
    Stage(name="Training", work="", seconds=1000, bar_count=2),
    Stage(name="Encoding", work="", seconds=1000),
]


@pytest.fixture
def clock(monkeypatch):
    """A list whose one element is the value of `time.monotonic`."""
    seconds = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: seconds[0])
    return seconds


def test_a_slow_stage_corrects_its_own_estimate_and_that_of_later_stages(clock):
    remaining_time = RemainingTime(STAGES)
    assert remaining_time.estimate_seconds() == 2010
    remaining_time.open_bar("Training: fold 0", reused_fraction=0)
    assert remaining_time.estimate_seconds() == 2000  # Tiling was reused.
    clock[0] = 5000  # The first step includes compilation, so its rate is ignored.
    remaining_time.advance_bar("Training: fold 0", 0.01)
    assert remaining_time.estimate_seconds() == 1995
    clock[0] += 3 * 495
    remaining_time.advance_bar("Training: fold 0", 0.99)
    assert remaining_time.estimate_seconds() == pytest.approx(3 * 1500, rel=0.1)


def test_a_short_stage_and_reused_work_barely_change_the_rate(clock):
    remaining_time = RemainingTime(STAGES)
    remaining_time.open_bar("Tiling", reused_fraction=0)
    for clock[0] in (10, 20):
        remaining_time.advance_bar("Tiling", 0.5)
    remaining_time.close_bar("Tiling")
    remaining_time.open_bar("Encoding with branch 1", reused_fraction=0)  # It is not a stage.
    remaining_time.open_bar("Training", reused_fraction=1)
    assert remaining_time.estimate_seconds() == pytest.approx(1500, rel=0.1)


def test_a_log_gets_plain_lines_with_the_remaining_time_of_the_run(capsys, monkeypatch, clock):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    with track_stages(STAGES), create_progress_bar("Tiling", 2, "slide") as bar:
        clock[0] = 5
        bar.update()
        with create_progress_bar("Decoding", 1, "batch") as nested_bar:
            nested_bar.update()
    log = capsys.readouterr().err
    assert all(line.isascii() and line.isprintable() for line in log.split("\n")) and "|" not in log
    line = log.splitlines()[1]
    assert line.startswith("Tiling: 1/2") and line.endswith("run: 5 s elapsed, about 33 min left]")


def test_a_terminal_gets_a_bar_with_the_remaining_time_of_the_run(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with track_stages(STAGES), create_progress_bar("Encoding", 2, "slide"):
        assert terminal.getvalue().startswith("\rEncoding:   0%|")
        assert "about 17 min left" in terminal.getvalue()


def test_a_duration_is_formatted_in_a_suitable_unit():
    durations = [format_duration(seconds) for seconds in (99, 600, 9000, 432_000)]
    assert durations == ["99 s", "10 min", "2.5 h", "5.0 days"]
