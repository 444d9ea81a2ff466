"""Writes each epoch's losses and validation score in TensorBoard's format, during training."""

import contextlib
import contextvars
import dataclasses
import importlib.util
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.history import METRIC_COLUMNS


@dataclasses.dataclass
class _EventLog:
    """One subdirectory a training run. Its events replace those of earlier commands."""

    directory: Path
    epoch_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """The epochs that this command has written, by run name."""

    def write_epochs(self, run_name: str, metrics: np.ndarray) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        run_directory, wall_time = self.directory / run_name, time.time()
        events: list[dict[str, Any]] = []
        if run_name not in self.epoch_counts:
            shutil.rmtree(run_directory, ignore_errors=True)
            events.append({"file_version": "brain.Event:2"})
            # A running TensorBoard discards the points that it has read from this step on.
            events.append({"step": 0, "session_log": {"status": "START"}})
        epoch_count = int(np.flatnonzero(np.isfinite(metrics).any(axis=1)).max(initial=-1)) + 1
        for epoch_index in range(self.epoch_counts.get(run_name, 0), epoch_count):
            values = [
                {"tag": tag, "simple_value": value}
                for tag, value in zip(METRIC_COLUMNS, metrics[epoch_index].tolist(), strict=True)
                if np.isfinite(value)
            ]
            events.append({"step": epoch_index + 1, "summary": {"value": values}})
        self.epoch_counts[run_name] = epoch_count
        run_directory.mkdir(parents=True, exist_ok=True)
        new_path = run_directory / f"events.out.tfevents.{wall_time:.6f}"
        with next(run_directory.glob("events.*"), new_path).open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=wall_time, **event).SerializeToString())


_current_log: contextvars.ContextVar[_EventLog | None] = contextvars.ContextVar(
    "current_log", default=None
)


@contextlib.contextmanager
def open_tensorboard_log(directory: Path) -> Iterator[None]:
    """Directs `log_epochs` to `directory`, on the primary process, if TensorBoard is installed."""
    is_enabled = distributed.is_primary_process() and importlib.util.find_spec("tensorboard")
    token = _current_log.set(_EventLog(directory) if is_enabled else None)
    try:
        yield
    finally:
        _current_log.reset(token)


def log_epochs(stage: str, fold_index: int, ensemble_index: int, metrics: np.ndarray) -> None:
    """Writes the epochs of one run that are new. Outside `open_tensorboard_log`, does nothing.

    `metrics` is (epoch, 3) with the columns `METRIC_COLUMNS`, and NaN where there is no value yet.
    It includes the epochs of a restored checkpoint. The other arguments are as in curves.csv.
    """
    if log := _current_log.get():
        log.write_epochs(_format_run_name(stage, fold_index, ensemble_index), metrics)


def log_training_history(history: pd.DataFrame) -> None:
    """Makes the log equal to curves.csv: adds the reused runs, and deletes other studies' runs."""
    if not (log := _current_log.get()):
        return
    run_names = set()
    for labels, rows in history.groupby(["stage", "fold", "member"]):
        run_names.add(run_name := _format_run_name(*labels))
        log.write_epochs(run_name, rows.reindex(columns=METRIC_COLUMNS).to_numpy(float))
    for run_directory in {path.parent for path in log.directory.glob("*/events.out.tfevents.*")}:
        if run_directory.name not in run_names:
            shutil.rmtree(run_directory)


def _format_run_name(stage: str, fold_index: int, ensemble_index: int) -> str:
    return f"{stage.replace(' ', '')}_fold{fold_index}_member{ensemble_index}"
