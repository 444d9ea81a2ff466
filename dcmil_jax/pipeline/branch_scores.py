"""Scores patients on each Curriculum I branch's own features, to show what that branch holds."""

import numpy as np
import pandas as pd

from dcmil_jax.clinical.splits import create_split_table
from dcmil_jax.encoders.curriculum_training import fit_log_odds
from dcmil_jax.pipeline.study import StudyInputs


def score_branches(inputs: StudyInputs) -> dict[str, pd.DataFrame]:
    """Returns patient_id,fold,role,risk for each magnification's name, if encoders were trained.

    A risk is the log odds from a regression on the training patients' mean features. A branch's
    own classifier would not do, since it also sees the features of all coarser branches.
    """
    if inputs.encoder_history is None or inputs.tiles is None:
        return {}
    splits, names = inputs.splits, inputs.tiles.spec.names
    tables: dict[str, list[pd.DataFrame]] = {name: [] for name in names}
    for fold in splits.folds:
        rows, files = create_split_table([fold]), inputs.feature_sets[fold.index].files
        bags = (
            np.concatenate([files[slide_id].read() for slide_id in splits.slides_by_patient[name]])
            for name in rows["patient_id"]
        )
        means = np.stack([bag.mean(axis=0, dtype=float) for bag in bags])
        labels = splits.get_risk_labels(rows["patient_id"].tolist())
        is_fitted = (rows["role"] == "train").to_numpy() & (labels >= 0)
        for name, features in zip(names, np.split(means, len(names), axis=1), strict=True):
            coefficients, intercept = fit_log_odds(features[is_fitted], labels[is_fitted])
            tables[name].append(rows.assign(risk=features @ coefficients + intercept))
    return {name: pd.concat(items, ignore_index=True) for name, items in tables.items()}
