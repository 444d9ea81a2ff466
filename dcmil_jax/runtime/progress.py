"""Progress with the remaining time: a bar in a terminal or notebook, and plain lines in a log."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm
from tqdm.auto import tqdm as interactive_tqdm

from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.remaining_time import RemainingTime, Stage, format_duration

_LOG_INTERVAL_SECONDS = 30

_current_run: contextvars.ContextVar[RemainingTime | None] = contextvars.ContextVar(
    "current_run", default=None
)


@contextlib.contextmanager
def track_stages(stages: Sequence[Stage]) -> Iterator[None]:
    """Within this context, each bar shows the remaining time of all `stages`, and not its own."""
    token = _current_run.set(RemainingTime(stages) if stages else None)
    try:
        yield
    finally:
        _current_run.reset(token)


class _Progress(tqdm):
    """Reports to the current run, and adds the field `times` to `bar_format`."""

    def __init__(self, *, desc: str, total: int | None, initial: int, **options: Any) -> None:
        self._run, self._description = _current_run.get(), desc
        if self._run:
            self._run.open_bar(desc, initial / total if total else 1)
        super().__init__(desc=desc, total=total, initial=initial, **options)

    def update(self, n: float | None = 1) -> bool | None:
        # Every long stage has a bar, so this is where a job of several processes stops.
        distributed.poll_termination()
        if self._run and self.total and n:
            self._run.advance_bar(self._description, n / self.total)
        return super().update(n)

    def close(self) -> None:
        super().close()
        if self._run:
            self._run.close_bar(self._description)
            self._run = None  # tqdm closes a bar again when it is deleted.

    @property
    def format_dict(self) -> Any:
        values = super().format_dict
        elapsed_seconds, remaining_seconds = values["elapsed"], None
        if self._run:
            elapsed_seconds = time.monotonic() - self._run.start_time
            remaining_seconds = self._run.estimate_seconds()
        elif self.total and self.initial < self.n < self.total:
            remaining_seconds = elapsed_seconds * (self.total - self.n) / (self.n - self.initial)
        times = f"{format_duration(elapsed_seconds)} elapsed"
        if remaining_seconds is not None:
            times += f", about {format_duration(remaining_seconds)} left"
        return values | {"times": f"run: {times}" if self._run else times}


class _ProgressBar(_Progress, interactive_tqdm):
    pass


class _ProgressLog(_Progress):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Writes a whole line. The result False keeps `close` from writing a carriage return."""
        if self.total != 0:
            print(self, file=sys.stderr, flush=True)
        return False


def create_progress_bar(
    description: str, total: int | None, unit: str, completed_count: int = 0
) -> tqdm:
    """Returns a bar that only the primary process shows; in a log, as a line twice a minute."""
    options: dict[str, Any] = {
        "desc": description,
        "total": total,
        "unit": unit,
        "initial": completed_count,
        "disable": not distributed.is_primary_process(),
        "smoothing": 0.05,
    }
    details = "{n_fmt}/{total_fmt}, {rate_fmt}{postfix} [{times}]"
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        bar_format = "{l_bar}{bar}| " + details
        return _ProgressBar(bar_format=bar_format, mininterval=0.2, dynamic_ncols=True, **options)
    return _ProgressLog(
        bar_format="{desc}: " + details,
        mininterval=_LOG_INTERVAL_SECONDS,
        miniters=1,
        leave=False,
        ncols=sys.maxsize,
        **options,
    )
