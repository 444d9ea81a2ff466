import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.history import create_history_table
from dcmil_jax.runtime.tensorboard_log import (
    log_epochs,
    log_training_history,
    open_tensorboard_log,
)

METRICS = np.array([[3, np.nan, 0.5], [2, np.nan, 0.625], [1, np.nan, 0.75]])


def read_scalars(directory):
    """Returns (step, value) pairs by run and tag, from TensorBoard's reader."""
    reader = EventMultiplexer(purge_orphaned_data=False).AddRunsFromDirectory(str(directory))
    return {
        (run, tag): [(event.step, event.value) for event in reader.Scalars(run, tag)]
        for run, tags in reader.Reload().Runs().items()
        for tag in tags["scalars"]
    }


def truncate_metrics(epoch_count):
    return np.where(np.arange(3)[:, None] < epoch_count, METRICS, np.nan)


def test_each_epoch_is_readable_during_training_and_a_resumed_run_does_not_repeat_it(tmp_path):
    key = "branch2_fold1_member0", "train_loss"
    with open_tensorboard_log(tmp_path):
        for epoch_count in (1, 2, 3):
            log_epochs("branch 2", 1, 0, truncate_metrics(epoch_count))
            assert len(read_scalars(tmp_path)[key]) == epoch_count
    with open_tensorboard_log(tmp_path):  # The checkpoint is that of epoch 1.
        log_epochs("branch 2", 1, 0, truncate_metrics(2))
        log_epochs("branch 2", 1, 0, METRICS)
    assert read_scalars(tmp_path) == {
        key: [(1, 3), (2, 2), (3, 1)],
        (key[0], "validation_score"): [(1, 0.5), (2, 0.625), (3, 0.75)],
    }


def test_the_final_history_adds_reused_runs_and_deletes_stale_runs(tmp_path):
    with open_tensorboard_log(tmp_path):
        for fold_index in (1, 2):
            log_epochs("survival", fold_index, 0, 2 * METRICS)
    table = create_history_table(METRICS, 0).assign(stage="survival", member=0)
    with open_tensorboard_log(tmp_path):
        log_epochs("survival", 0, 0, METRICS)
        log_training_history(pd.concat([table.assign(fold=0), table.assign(fold=1)]))
    losses = {run: points for (run, tag), points in read_scalars(tmp_path).items() if "loss" in tag}
    assert losses == {f"survival_fold{index}_member0": [(1, 3), (2, 2), (3, 1)] for index in (0, 1)}


def test_only_the_primary_process_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "is_primary_process", lambda: False)
    with open_tensorboard_log(tmp_path):
        log_epochs("survival", 0, 0, METRICS)
    assert not list(tmp_path.iterdir())
