"""Prevents outcome leakage: a trained encoder's features are valid only in the encoder's fold."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.cohort_splits import CohortSplits, split_patients
from dcmil_jax.pipeline.feature_sets import FeatureSet
from dcmil_jax.upstream_formats.split_workbooks import is_upstream_splits

logger = logging.getLogger(__name__)

_FOLD_FLAGS = ("folds", "group_by_site", "protocol", "repeats")


def get_encoder_folds(sets: Sequence[FeatureSet]) -> list[Fold] | None:
    """Returns the folds that the sets' encoders were trained under, if each set records one."""
    folds = [fold for feature_set in sets if (fold := feature_set.provenance.fold)]
    return list({fold.index: fold for fold in folds}.values()) if len(folds) == len(sets) else None


def assign_feature_files(
    sets: Sequence[FeatureSet],
    splits: CohortSplits,
    cohort: Cohort,
    required_flags: Collection[str],
) -> tuple[CohortSplits, dict[int, FeatureSet]]:
    """Returns the splits, and each fold's set. `splits` must have any `get_encoder_folds`."""
    if get_encoder_folds(sets):
        splits = adopt_encoder_splits(splits, cohort, required_flags)
    return splits, assign_sets_to_folds(sets, splits)


def adopt_encoder_splits(
    splits: CohortSplits, cohort: Cohort, required_flags: Collection[str]
) -> CohortSplits:
    """Returns `splits` with a config that describes its folds, which are the encoders'.

    Raises an `InputError` if `--splits`, or one of `required_flags`, requests other folds.
    """
    folds, requested_config = splits.folds, splits.config
    test_counts = pd.Series([patient for fold in folds for patient in fold.test]).value_counts()
    repeat_count = int(test_counts.max())
    sites = splits.patients.set_index("patient_id")["site"]
    shares_sites = any(set(sites[list(fold.train)]) & set(sites[list(fold.test)]) for fold in folds)
    adopted_config = dataclasses.replace(
        requested_config,
        folds=len(folds) // repeat_count,
        repeats=repeat_count,
        protocol=folds[0].protocol,
        group_by_site=bool(sites.notna().all()) and not shares_sites,
    )
    conflicting_flags = [
        flag
        for flag in _FOLD_FLAGS
        if flag in required_flags
        and getattr(requested_config, flag) != getattr(adopted_config, flag)
    ]
    if requested_config.splits:
        requested_folds, _ = split_patients(splits.patients, adopted_config, cohort)
        test_ids_by_fold = {fold.index: fold.test for fold in requested_folds}
        if any(test_ids_by_fold.get(fold.index) != fold.test for fold in folds):
            conflicting_flags.append("splits")
    if conflicting_flags:
        raise InputError(
            "The encoders of --features were fitted to the outcomes of their own training "
            f"patients, and --{conflicting_flags[0]} requests other folds, which would leak those "
            f"outcomes into the test split. Drop --{conflicting_flags[0]}, or run the study from "
            "--tiles."
        )
    logger.info(
        "Using the %d folds that the features' encoders were trained under, with --protocol=%s.",
        *(len(folds), adopted_config.protocol),
    )
    return dataclasses.replace(splits, config=adopted_config)


def assign_sets_to_folds(sets: Sequence[FeatureSet], splits: CohortSplits) -> dict[int, FeatureSet]:
    """Returns each fold's features, or raises an `InputError` if outcomes could leak."""
    fold_indices = [fold.index for fold in splits.folds]
    if len(sets) == 1 and sets[0].provenance.outcome_exposure == "none":
        return dict.fromkeys(fold_indices, sets[0])
    if all(feature_set.provenance.fold for feature_set in sets):
        sets_by_fold = {
            fold.index: feature_set for feature_set in sets if (fold := feature_set.provenance.fold)
        }
        return {index: sets_by_fold[index] for index in fold_indices}
    return _assign_sets_by_directory(sets, fold_indices, splits.config.splits)


def _assign_sets_by_directory(
    sets: Sequence[FeatureSet], fold_indices: Sequence[int], splits_path: Path | None
) -> dict[int, FeatureSet]:
    """Assigns features that do not record their encoder's patients, so `--splits` must."""
    if splits_path and _has_upstream_files(sets) and not is_upstream_splits(splits_path):
        raise InputError(
            "The features of --features were fitted to the outcomes of the authors' data_K.xlsx "
            f"splits, and {splits_path} would leak those into the test split. Pass those files as "
            "--splits."
        )
    if len(sets) > 1 and sets[0].provenance.encoder_fingerprint:
        raise InputError(
            "The features of --features come from a model without its model_patients.json, so the "
            "patients that each fold's encoder was fitted to are unknown, and their outcomes would "
            "leak into the test split. Run `dcmil encode` with the model in its study directory."
        )
    sets_by_fold = {feature_set.directory_fold: feature_set for feature_set in sets}
    if len(fold_indices) == len(sets) == 1 and None in sets_by_fold:
        # With one fold, a plain directory is unambiguous.
        sets_by_fold = {fold_indices[0]: sets[0]}
    if not splits_path or any(index not in sets_by_fold for index in fold_indices):
        raise InputError(
            "The features of --features come from an encoder that was fitted to one fold's "
            "outcomes, and other folds would leak those into the test split. Pass --splits with "
            "the folds that it was trained under, and a fold_K directory of features for each."
        )
    return {index: sets_by_fold[index] for index in fold_indices}


def _has_upstream_files(sets: Sequence[FeatureSet]) -> bool:
    """Only the authors' converted files have unknown outcome exposure and no fingerprint."""
    return any(
        file.provenance.outcome_exposure == "unknown" and not file.provenance.encoder_fingerprint
        for feature_set in sets
        for file in feature_set.files.values()
    )
