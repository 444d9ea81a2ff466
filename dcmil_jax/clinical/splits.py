"""Creates and validates cross-validation folds, by patient."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from dcmil_jax.clinical.cohort import Cohort, create_exclusions, get_strata
from dcmil_jax.clinical.matching import resolve_split_ids
from dcmil_jax.clinical.tables import format_values
from dcmil_jax.config import SplitConfig
from dcmil_jax.errors import InputError

ROLES = ("train", "validation", "test")
# A fold's non-test patients are partitioned into this many subsets, and the first is validation.
_INNER_FOLD_COUNT = 4
_MIN_STRATUM_SIZE = 10


@dataclasses.dataclass(frozen=True)
class Fold:
    """Sorted patient ids for each role.

    `validation` equals `test` under the paper's protocol, and is empty under fixed_epochs.
    """

    index: int
    train: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Reverses `dataclasses.asdict` followed by JSON serialization."""
        return cls(values["index"], *(tuple(values[role]) for role in ROLES))

    @property
    def protocol(self) -> Literal["nested", "fixed_epochs", "paper"]:
        if self.validation == self.test:
            return "paper"
        return "nested" if self.validation else "fixed_epochs"


def create_folds(
    patients: pd.DataFrame,
    config: SplitConfig,
    split_table: pd.DataFrame | None,
    cohort: Cohort | None = None,
) -> tuple[list[Fold], pd.DataFrame]:
    """Returns the folds, and the exclusions of the patients who are in no fold.

    `split_table` is the parsed `config.splits`, with the columns patient_id, fold and role.
    If it is None, the folds are drawn from `config.seed`, independently of the row order.
    With the `cohort` that `patients` are from, `split_table` may list slides in place of patients.
    """
    if config.splits and split_table is None:
        raise ValueError(f"config.splits is {config.splits}, but split_table is None.")
    patients, without_stratum = _select_stratified_patients(patients.sort_values("patient_id"))
    if split_table is not None:
        origin, hint = f"--splits={config.splits}", "Use splits with larger folds."
        if cohort:
            patient_ids = resolve_split_ids(split_table["patient_id"], cohort)
            split_table = split_table.assign(patient_id=patient_ids).drop_duplicates()
        folds = parse_split_table(split_table, origin)
        exclusion_reason = "not in --splits"
    else:
        origin, hint = f"--folds={config.folds}", "Lower --folds, or add patients."
        folds = _draw_folds(patients, config)
        exclusion_reason = "no site, which --group_by_site needs"
    folds = _intersect_with_cohort(folds, patients, origin)
    folds = [_assign_validation_split(fold, patients, config) for fold in folds]
    _validate_events(folds, patients, config.protocol, origin, hint)
    if config.group_by_site:
        _validate_sites(folds, patients, origin)
    unassigned = _exclude_unassigned_patients(folds, patients, exclusion_reason)
    return folds, pd.concat([without_stratum, unassigned], ignore_index=True)


def restrict_folds(
    folds: Sequence[Fold], patients: pd.DataFrame
) -> tuple[list[Fold], pd.DataFrame]:
    """Restricts an encoder's training folds to `patients`, without changing any patient's role.

    Also returns the exclusions of the patients who are in no fold.
    """
    origin, protocol = "the encoder's splits", folds[0].protocol
    patients, without_stratum = _select_stratified_patients(patients)
    folds = _intersect_with_cohort(folds, patients, origin)
    hint = "Use the cohort that the encoder was trained on."
    _validate_events(folds, patients, protocol, origin, hint)
    unassigned = _exclude_unassigned_patients(folds, patients, f"not in {origin}")
    return folds, pd.concat([without_stratum, unassigned], ignore_index=True)


def create_split_table(folds: Sequence[Fold]) -> pd.DataFrame:
    """Returns patient_id, fold and role. If `validation` equals `test`, only `test` is listed."""
    rows = [
        (patient_id, fold.index, role)
        for fold in folds
        for role in ROLES
        if role != "validation" or fold.validation != fold.test
        for patient_id in getattr(fold, role)
    ]
    return pd.DataFrame(rows, columns=["patient_id", "fold", "role"])


def has_comparable_pair(
    time: np.ndarray, event: np.ndarray, strata: np.ndarray | None = None
) -> bool:
    """Whether the C-index is defined: some patient is known to survive past another's event.

    A patient who is censored at the time of an event counts as surviving past it. Both must have
    the same index in `strata`.
    """
    strata = np.zeros(len(time), int) if strata is None else strata
    first_event_times = np.full(strata.max(initial=0) + 1, np.inf)
    np.minimum.at(first_event_times, strata[event], time[event])
    first_event_time = first_event_times[strata]
    return bool(((time > first_event_time) | ((time == first_event_time) & ~event)).any())


def _select_stratified_patients(patients: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the patients who have a stratum, if there are strata, and the others' exclusions."""
    if "stratum" not in patients:
        return patients, create_exclusions()
    is_missing = patients["stratum"] == ""
    counts = patients["stratum"][~is_missing].value_counts()
    if len(small_counts := counts[counts < _MIN_STRATUM_SIZE]) or counts.empty:
        raise InputError(
            f"--strata needs at least {_MIN_STRATUM_SIZE} patients in each group, and "
            f"{len(small_counts)} of its {len(counts)} groups have fewer "
            f"({format_values(small_counts.index, 3) or 'the column is empty'}). Merge them in the "
            "table, or drop them with --where."
        )
    missing_ids = patients["patient_id"][is_missing]
    return patients[~is_missing], create_exclusions((id_, "", "no stratum") for id_ in missing_ids)


def _sort_ids(patient_ids: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(patient_ids))


def parse_split_table(split_table: pd.DataFrame, origin: str) -> list[Fold]:
    """Reverses `create_split_table`. `origin` names the table in error messages."""
    conflicts = split_table[split_table.duplicated(["patient_id", "fold"], keep=False)]
    if len(conflicts):
        (patient_id, fold_index), rows = next(iter(conflicts.groupby(["patient_id", "fold"])))
        raise InputError(
            f"{origin} assigns several roles in one fold to {conflicts['patient_id'].nunique()} "
            f"of its patients (first: {patient_id}, in {' and '.join(rows['role'])} of fold "
            f"{fold_index}). Give each patient one role per fold."
        )
    folds = []
    for fold_index, rows in split_table.groupby("fold"):
        splits = (_sort_ids(rows["patient_id"][rows["role"] == role]) for role in ROLES)
        folds.append(Fold(int(fold_index), *splits))
    return folds


def _draw_folds(patients: pd.DataFrame, config: SplitConfig) -> list[Fold]:
    """Returns `config.folds * config.repeats` folds whose validation splits are empty."""
    assign_folds = _assign_stratified_folds
    if config.group_by_site:
        assign_folds = _assign_site_folds
        patients = patients[patients["site"].notna()]
        if (site_count := patients["site"].nunique()) < config.folds:
            raise InputError(
                f"--group_by_site needs a site for each of {config.folds} folds, and the cohort "
                f"has {site_count}. Set --site_column to the column of hospitals, or lower --folds."
            )
    patient_ids = patients["patient_id"]
    folds: list[Fold] = []
    for repeat_index in range(config.repeats):
        rng = np.random.default_rng([config.seed, 0, repeat_index])
        fold_indices = assign_folds(patients, config.folds, rng)
        for fold_index in range(config.folds):
            is_test = fold_indices == fold_index
            train, test = _sort_ids(patient_ids[~is_test]), _sort_ids(patient_ids[is_test])
            folds.append(Fold(len(folds), train, (), test))
    return folds


def _assign_stratified_folds(
    patients: pd.DataFrame, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns each patient's fold index: round-robin by stratum, label, event and a random key."""
    labels = patients["label"].fillna(-1).to_numpy(int)
    is_censored = ~patients["event"].to_numpy(bool)
    sorted_indices = np.lexsort(
        (rng.random(len(labels)), is_censored, -labels, get_strata(patients))
    )
    return np.argsort(sorted_indices) % fold_count


def _assign_site_folds(
    patients: pd.DataFrame, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns each patient's fold index, which is equal for all patients of a site.

    Sites are assigned greedily in order of randomly perturbed size, each to the fold that has the
    smallest fraction of the site's (label, event) strata so far.
    """
    strata = 2 * patients["label"].fillna(-1).to_numpy(int) + patients["event"].to_numpy(int)
    contingency_table = pd.crosstab(patients["site"].to_numpy(), strata)
    site_counts = contingency_table.to_numpy()  # (site, stratum)
    site_fractions = site_counts / site_counts.sum(axis=0)
    perturbed_sizes = site_counts.sum(axis=1) * rng.uniform(0.5, 1.5, len(site_counts))
    fold_fractions = np.zeros((fold_count, site_counts.shape[1]))
    folds_by_site = {}
    for rank, site_index in enumerate(np.argsort(-perturbed_sizes)):
        costs = fold_fractions @ site_counts[site_index]
        fold_index = rank if rank < fold_count else int(np.argmin(costs))
        fold_fractions[fold_index] += site_fractions[site_index]
        folds_by_site[contingency_table.index[site_index]] = fold_index
    return patients["site"].map(folds_by_site).to_numpy(int)


def _assign_validation_split(fold: Fold, patients: pd.DataFrame, config: SplitConfig) -> Fold:
    """Returns `fold` with the protocol's validation split. No test outcome is read."""
    if config.protocol != "nested":
        validation = fold.test if config.protocol == "paper" else ()
        return Fold(fold.index, _sort_ids(fold.train + fold.validation), validation, fold.test)
    if fold.validation:
        return fold
    non_test_patients = patients[patients["patient_id"].isin(fold.train)]
    rng = np.random.default_rng([config.seed, 1, fold.index])
    is_validation = _assign_stratified_folds(non_test_patients, _INNER_FOLD_COUNT, rng) == 0
    patient_ids = non_test_patients["patient_id"]
    return dataclasses.replace(
        fold,
        train=_sort_ids(patient_ids[~is_validation]),
        validation=_sort_ids(patient_ids[is_validation]),
    )


def _intersect_with_cohort(
    folds: Sequence[Fold], patients: pd.DataFrame, origin: str
) -> list[Fold]:
    """Removes the ids that are not in `patients`, after checking that the splits are disjoint."""
    cohort_ids = set(patients["patient_id"])
    restricted_folds = []
    for fold in folds:
        train, validation, test = (set(getattr(fold, role)) for role in ROLES)
        overlap = train & (validation | test)
        if validation != test:
            overlap |= validation & test
        if overlap:
            raise InputError(f"{min(overlap)} has two roles in fold {fold.index} of {origin}.")
        splits = (_sort_ids(split & cohort_ids) for split in (train, validation, test))
        restricted_folds.append(Fold(fold.index, *splits))
    if not any(fold.train or fold.test for fold in restricted_folds):
        split_ids = (patient_id for fold in folds for patient_id in fold.train + fold.test)
        raise InputError(
            f"No patient of {origin} is in the cohort. Its first id is {next(split_ids, None)!r}, "
            f"and the cohort's is {min(cohort_ids, default=None)!r}. If it lists slides, "
            "add a slide_id column to --clinical."
        )
    return restricted_folds


def _validate_events(
    folds: Sequence[Fold], patients: pd.DataFrame, protocol: str, origin: str, hint: str
) -> None:
    roles = ("train", "test") if protocol == "fixed_epochs" else ROLES
    for fold, role in itertools.product(folds, roles):
        split = patients[patients["patient_id"].isin(getattr(fold, role))]
        event = split["event"].to_numpy(bool)
        if not has_comparable_pair(split["time_days"].to_numpy(float), event, get_strata(split)):
            raise InputError(
                f"Too few events for {origin}: the cohort has {patients['event'].sum()} among "
                f"{len(patients)} patients, and the {len(split)} {role} patients of fold "
                f"{fold.index} have {event.sum()}. Each split of a fold needs an event and a "
                f"patient with a longer follow-up. {hint}"
            )


def _validate_sites(folds: Sequence[Fold], patients: pd.DataFrame, origin: str) -> None:
    sites = patients.set_index("patient_id")["site"].fillna("unknown")
    for fold in folds:
        if shared_sites := set(sites[list(fold.train)]) & set(sites[list(fold.test)]):
            raise InputError(
                f"{origin} has site {min(shared_sites)} in both train and test of fold "
                f"{fold.index}. Remove --splits or --group_by_site."
            )


def _exclude_unassigned_patients(
    folds: Sequence[Fold], patients: pd.DataFrame, reason: str
) -> pd.DataFrame:
    assigned_ids = set(create_split_table(folds)["patient_id"])
    unassigned_ids = sorted(set(patients["patient_id"]) - assigned_ids)
    return create_exclusions((patient_id, "", reason) for patient_id in unassigned_ids)
