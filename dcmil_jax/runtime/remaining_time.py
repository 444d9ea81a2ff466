"""A run's remaining time: the plan of its stages, corrected by the rate that they achieve."""

import dataclasses
import time
from collections.abc import Sequence

_PRIOR_FRACTION = 0.05
"""The observed rate outweighs the plan once this fraction of the planned time is complete."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage of a plan. Its progress bars have the description `name`, or `name: detail`."""

    name: str
    work: str
    """What the stage processes, in words."""
    seconds: float
    disk_bytes: float = 0
    memory_bytes: float = 0
    """What the stage holds, besides the libraries."""
    bar_count: int = 1
    """The stage's consecutive progress bars, which take equal time."""


@dataclasses.dataclass
class _StageProgress:
    stage: Stage
    start_time: float | None = None
    """The time of the first update. What precedes it is mostly compilation."""
    elapsed_seconds: float = 0
    observed_fraction: float = 0
    """The part of the stage that was computed in `elapsed_seconds`."""
    completed_fraction: float = 0
    """It also includes work that was reused."""
    open_bar_count: int = 0


class RemainingTime:
    """Receives the events of the progress bars. It ignores bars that belong to no stage."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.start_time = time.monotonic()
        self._stages = [_StageProgress(stage) for stage in stages]

    def open_bar(self, description: str, reused_fraction: float) -> None:
        if not (progress := self._find_stage(description)):
            return
        progress.open_bar_count += 1
        progress.completed_fraction += reused_fraction / progress.stage.bar_count
        # What earlier stages have not reported was reused, unless they run concurrently.
        for earlier in self._stages[: self._stages.index(progress)]:
            if not earlier.open_bar_count:
                earlier.completed_fraction = 1

    def advance_bar(self, description: str, fraction: float) -> None:
        if not (progress := self._find_stage(description)):
            return
        progress.completed_fraction += fraction / progress.stage.bar_count
        if progress.start_time is None:
            progress.start_time = time.monotonic()
        else:
            progress.elapsed_seconds = time.monotonic() - progress.start_time
            progress.observed_fraction += fraction / progress.stage.bar_count

    def close_bar(self, description: str) -> None:
        if progress := self._find_stage(description):
            progress.open_bar_count -= 1

    def estimate_seconds(self) -> float:
        """A stage's own rate corrects its plan, and the rate of all stages corrects the others."""
        run_slowdown = _estimate_slowdown(self._stages, prior_slowdown=1)
        return sum(
            progress.stage.seconds
            * max(0, 1 - progress.completed_fraction)
            * _estimate_slowdown([progress], run_slowdown)
            for progress in self._stages
            if progress.stage.seconds
        )

    def _find_stage(self, description: str) -> _StageProgress | None:
        name = description.partition(":")[0]
        return next((progress for progress in self._stages if progress.stage.name == name), None)


def _estimate_slowdown(stages: Sequence[_StageProgress], prior_slowdown: float) -> float:
    """Returns the ratio of actual to planned time, shrunk toward `prior_slowdown`."""
    prior_seconds = _PRIOR_FRACTION * sum(progress.stage.seconds for progress in stages)
    planned_seconds = sum(p.stage.seconds * p.observed_fraction for p in stages)
    elapsed_seconds = sum(progress.elapsed_seconds for progress in stages)
    return (elapsed_seconds + prior_slowdown * prior_seconds) / (planned_seconds + prior_seconds)


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 100 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"
