"""One fold's trained runs, and the checkpoint in which a `--fold` job leaves them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dcmil_jax.runtime import checkpoints, distributed
from dcmil_jax.runtime.history import METRIC_COLUMNS, create_history_table
from dcmil_jax.survival.interface import FitResult


class FoldResult(NamedTuple):
    validation_c_indices: np.ndarray
    """(candidate,). NaN without a sweep."""
    runs: list[FitResult]
    """Of the chosen candidate: one for each rotation and seed, those of rotation 0 first."""

    @property
    def chosen_index(self) -> int:
        """The first candidate with the highest validation C-index."""
        return int(self.validation_c_indices.argmax())


def save_fold_result(directory: Path, result: FoldResult) -> None:
    runs = list(map(_convert_to_arrays, result.runs))
    checkpoints.save_pytree(directory, result._asdict() | {"runs": runs})


def load_fold_result(directory: Path) -> FoldResult | None:
    """Returns None if there is no checkpoint in `directory`."""
    if not all(distributed.all_gather_json(directory.exists())):
        return None
    arrays = checkpoints.load_pytree(directory)
    return FoldResult(arrays["validation_c_indices"], list(map(_parse_run, arrays["runs"])))


def _convert_to_arrays(run: FitResult) -> dict[str, Any]:
    if run.history is None:
        return run._asdict()
    metrics, selected = run.history[list(METRIC_COLUMNS)], run.history["selected"]
    return run._asdict() | {"history": [metrics.to_numpy(), selected.argmax()]}


def _parse_run(arrays: dict[str, Any]) -> FitResult:
    history = create_history_table(*arrays["history"]) if arrays["history"] else None
    return FitResult(arrays["state"], arrays["held_out_risks"], history, bool(arrays["is_sampled"]))
