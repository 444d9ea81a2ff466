"""A study's plan: what `--dry_run` prints, and what a run's remaining time starts from."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol, cast, overload

from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.commands.study_outputs import FoldJobResult, StudyResult
from dcmil_jax.runtime.remaining_time import Stage, format_duration


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyPlan:
    """The result of `dry_run=True`. Every number is an estimate."""

    stages: list[Stage]
    notes: list[str]
    base_memory_bytes: float
    """The memory of the libraries, if the device is the CPU."""
    available_memory_bytes: int
    """Of one device. On CPU, that is the host's memory."""
    free_disk_bytes: int

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    @property
    def disk_bytes(self) -> float:
        return sum(stage.disk_bytes for stage in self.stages)

    @property
    def memory_bytes(self) -> float:
        return self.base_memory_bytes + max(stage.memory_bytes for stage in self.stages)

    def __str__(self) -> str:
        rows = [("Stage", "Work", "Time", "Disk", "Memory")] + [
            (
                stage.name,
                stage.work,
                format_duration(stage.seconds),
                format_bytes(stage.disk_bytes),
                format_bytes(self.base_memory_bytes + stage.memory_bytes),
            )
            for stage in self.stages
        ]
        name_width, work_width = (max(len(row[index]) for row in rows) for index in (0, 1))
        lines = [
            f"{name:{name_width}}  {work:{work_width}}  {time:>9}  {disk:>8}  {memory:>8}"
            for name, work, time, disk, memory in rows
        ]
        return "\n".join(
            [
                *lines,
                "",
                f"Time:   about {format_duration(self.seconds)} on this device.",
                _format_demand("Disk:  ", self.disk_bytes, self.free_disk_bytes),
                _format_demand("Memory:", self.memory_bytes, self.available_memory_bytes),
                *self.notes,
                "Nothing was written. Drop --dry_run to run the study.",
            ]
        )


def _format_demand(label: str, required_bytes: float, available_bytes: float) -> str:
    warning = " That may not be enough." if required_bytes > available_bytes else ""
    required, available = map(format_bytes, (required_bytes, available_bytes))
    return f"{label} about {required}, of {available} available.{warning}"


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


class StudyCommand(Protocol):
    """`run` or `demo`, whose result depends on `dry_run` and `fold`."""

    @overload
    def __call__(self, *, dry_run: Literal[True], **flags: Any) -> StudyPlan: ...
    @overload
    def __call__(self, *, fold: int, **flags: Any) -> FoldJobResult: ...
    @overload
    def __call__(self, **flags: Any) -> StudyResult: ...


def define_study_command(
    function: Callable[[Settings], StudyResult | FoldJobResult | StudyPlan],
) -> StudyCommand:
    return cast(StudyCommand, define_command(function))
