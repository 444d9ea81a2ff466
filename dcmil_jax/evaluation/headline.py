"""The headline C-index and paired differences, for scripts that need no report.

`scores` is patient_id,fold,role,risk, as in fold_predictions.csv, and `patients` is
patient_id,time_days,event. If every fold tests every patient, the folds are the models of an
ensemble, and the interval is over patients.
"""

import dataclasses
from collections.abc import Callable

import pandas as pd

from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.concordance import compute_harrell_c
from dcmil_jax.evaluation.estimates import Estimate, Summary
from dcmil_jax.evaluation.folds import ScoredFold, ScoredFolds


def headline(scores: pd.DataFrame, patients: pd.DataFrame) -> Summary:
    """Returns Harrell's C, with its corrected 95% interval and its p-value against 0.5."""
    folds = ScoredFolds.from_predictions(scores, patients)
    return folds.summarize_statistic(lambda fold: compute_harrell_c(fold.test))


def paired_difference(
    scores: pd.DataFrame,
    reference: pd.DataFrame,
    patients: pd.DataFrame,
    statistic: Callable[[pd.DataFrame], Estimate] = compute_harrell_c,
) -> Summary:
    """Returns `statistic` of `scores` minus that of `reference`.

    Raises InputError unless both test the same patients in each fold.
    """
    folds = ScoredFolds.from_predictions(scores, patients)
    reference_folds = ScoredFolds.from_predictions(reference, patients)
    if len(folds.folds) != len(reference_folds.folds):
        raise InputError(
            f"The study has {_describe_folds(folds)}, but the reference has "
            f"{_describe_folds(reference_folds)}."
        )
    paired_folds = [
        _add_reference_risks(fold, reference_folds.folds[fold_index], fold_index)
        for fold_index, fold in enumerate(folds.folds)
    ]

    # Two ensembles may differ in size, so their individual models are not paired.
    folds = dataclasses.replace(folds, folds=paired_folds, ensemble_folds=())
    return folds.summarize_difference(statistic, "risk", "reference_risk")


def _add_reference_risks(fold: ScoredFold, reference: ScoredFold, fold_index: int) -> ScoredFold:
    mismatched_ids = sorted(set(fold.test["patient_id"]) ^ set(reference.test["patient_id"]))
    if mismatched_ids:
        raise InputError(
            f"Fold {fold_index} tests {len(mismatched_ids)} patients in only one of the two "
            f"studies (first: {mismatched_ids[0]})."
        )
    test_rows = fold.test.assign(reference_risk=reference.test["risk"].to_numpy())
    return dataclasses.replace(fold, test=test_rows)


def _describe_folds(folds: ScoredFolds) -> str:
    return "an external cohort" if folds.ensemble_folds else f"{len(folds.folds)} folds"
