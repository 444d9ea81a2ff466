"""The training history that both curriculums record."""

import numpy as np
import pandas as pd

METRIC_COLUMNS = ("train_loss", "validation_loss", "validation_score")


def create_history_table(metrics: np.ndarray, selected_epoch_index: int) -> pd.DataFrame:
    """Returns the columns of `curves.csv` from `epoch` on, with one row an epoch.

    `metrics` is (epoch, 3): training loss, validation loss and validation score.
    """
    epoch_indices = np.arange(len(metrics))
    return pd.DataFrame(
        {
            "epoch": epoch_indices + 1,
            **dict(zip(METRIC_COLUMNS, metrics.T, strict=True)),
            "selected": epoch_indices == selected_epoch_index,
        }
    )
