"""Each method's mean over seeds, and its paired difference from the first method."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.concordance import compute_auc, compute_harrell_c
from dcmil_jax.evaluation.estimates import DIFFERENCE_RANGE, Estimate, Summary, format_p_value
from dcmil_jax.evaluation.folds import OPTIMISTIC_WARNING, ScoredFold, ScoredFolds

type _Statistic = Callable[[pd.DataFrame], Estimate]
type _TestSets = tuple[tuple[str, ...], ...]

COLUMNS = (
    *("run", "reference", "metric", "value", "reference_value", "difference", "low", "high", "p"),
    *("note", "seed_count", "seed_sd", "value_low", "value_high"),
    *("reference_seed_count", "reference_seed_sd", "studies"),
)
"""Those of comparison.csv. `low` and `high` bound the difference."""


@dataclasses.dataclass(frozen=True, eq=False)
class StudyResults:
    """The outputs of a finished study that a comparison needs."""

    name: str
    fold_predictions: pd.DataFrame
    """patient_id,fold,role,risk."""
    patients: pd.DataFrame
    """patient_id,time_days,event."""
    horizon_years: float
    is_optimistic: bool
    """Whether checkpoints were selected on the reported patients."""

    @functools.cached_property
    def scored_folds(self) -> ScoredFolds:
        """Sorted by their test patients, so that the folds' indices do not affect pairing."""
        scored = ScoredFolds.from_predictions(self.fold_predictions, self.patients)
        return dataclasses.replace(scored, folds=sorted(scored.folds, key=_get_test_ids))

    @functools.cached_property
    def test_sets(self) -> _TestSets:
        return tuple(map(_get_test_ids, self.scored_folds.folds))


class _Method:
    """Studies that differ only in seed.

    Seeds share their patients, so they are not independent observations. Those with equal folds are
    averaged within each fold, and those with other folds are repeats of the cross-validation.
    """

    def __init__(self, studies: Sequence[StudyResults]) -> None:
        self.studies, self.name = studies, studies[0].name
        self.studies_by_test_sets = collections.defaultdict(list)
        for study in sorted(studies, key=lambda study: study.test_sets):
            self.studies_by_test_sets[study.test_sets].append(study)
        self._seed_folds = [
            seed_folds
            for group in self.studies_by_test_sets.values()
            for seed_folds in zip(*(study.scored_folds.folds for study in group), strict=True)
        ]
        self._indices = {folds[0]: index for index, folds in enumerate(self._seed_folds)}
        # Two ensembles may differ in size, so their individual models are not paired.
        self.scored_folds = dataclasses.replace(
            studies[0].scored_folds, folds=list(self._indices), ensemble_folds=()
        )

    def average_seeds(self, statistic: _Statistic, fold_index: int) -> Estimate:
        estimates = [statistic(fold.test) for fold in self._seed_folds[fold_index]]
        value = float(np.mean([estimate.value for estimate in estimates]))
        return Estimate(value, np.mean([estimate.influence for estimate in estimates], axis=0))

    def summarize_value(self, statistic: _Statistic) -> Summary:
        return self.scored_folds.summarize_statistic(
            lambda fold: self.average_seeds(statistic, self._indices[fold])
        )

    def summarize_difference(self, statistic: _Statistic, reference: "_Method") -> Summary:
        def compute_difference(fold: ScoredFold) -> Estimate:
            index = self._indices[fold]
            return self.average_seeds(statistic, index) - reference.average_seeds(statistic, index)

        return self.scored_folds.summarize_statistic(compute_difference, DIFFERENCE_RANGE)

    def compute_seed_sd(self, statistic: _Statistic) -> float | None:
        """Returns the sample standard deviation of the studies' means over folds."""
        if len(self.studies) == 1:
            return None
        means = [_Method([study]).summarize_value(statistic).mean for study in self.studies]
        return None if None in means else float(np.std(np.array(means, float), ddof=1))


def compare_methods(
    studies_by_method: Sequence[Sequence[StudyResults]],
) -> tuple[pd.DataFrame, str]:
    """Subtracts the first method from each other one, in C and in AUC at the first's horizon.

    Returns the table of comparison.csv and a summary for the terminal. A single method gets rows
    without a reference. Raises InputError if methods differ in their test folds or outcomes.
    """
    methods = list(map(_Method, studies_by_method))
    reference, first_study = methods[0], methods[0].studies[0]
    for method in methods:
        for study in method.studies:
            _validate_outcomes(study, first_study)
        _validate_pairing(method, reference)
    horizon_days = CohortConfig(horizon_years=first_study.horizon_years).horizon_days
    statistics: dict[str, _Statistic] = {
        "C-index": compute_harrell_c,
        f"{first_study.horizon_years:g}-year AUC": functools.partial(
            compute_auc, horizon_days=horizon_days
        ),
    }
    records: dict[tuple[_Method, str], dict[str, Any]] = {}
    lines = ["Means, with 95% intervals"]
    for method in methods:
        lines.append(_describe_method(method))
        for label, statistic in statistics.items():
            values, text = _summarize_statistic(method, statistic)
            records[method, label] = {"run": method.name, "metric": label} | values
            lines.append(f"  {label:12}{text}")
    lines += ["Paired differences, with 95% intervals"] if methods[1:] else []
    for method in methods[1:]:
        lines.append(f"{method.name} minus {reference.name}")
        for label, statistic in statistics.items():
            values, text = _compare_statistic(method, reference, statistic)
            records[method, label] |= values | {
                f"reference_{name}": records[reference, label][name]
                for name in ("value", "seed_count", "seed_sd")
            }
            lines.append(f"  {label:12}{text}")
    lines += [f"{m.name} is {OPTIMISTIC_WARNING}." for m in methods if _format_warning(m)]
    rows = [records[method, label] for method in methods[1:] or methods for label in statistics]
    return pd.DataFrame(rows, columns=COLUMNS), "\n".join(lines)


def _describe_method(method: _Method) -> str:
    if len(method.studies) == 1:
        return method.name
    return f"{method.name}, {len(method.studies)} seeds: {_join_names(method.studies)}"


def _summarize_statistic(method: _Method, statistic: _Statistic) -> tuple[dict[str, Any], str]:
    """Returns the method's own columns of comparison.csv, and the same values as text."""
    summary, seed_sd = method.summarize_value(statistic), method.compute_seed_sd(statistic)
    values = {
        "value": summary.mean,
        "value_low": summary.low,
        "value_high": summary.high,
        "note": _join_notes(summary.reason, _format_interval_note(method), _format_warning(method)),
        "seed_count": len(method.studies),
        "seed_sd": seed_sd,
        "studies": _join_names(method.studies),
    }
    sd_text = "" if seed_sd is None else f"SD over seeds {seed_sd:.3f}"
    return values, _join_notes(str(summary), sd_text)


def _compare_statistic(
    method: _Method, reference: _Method, statistic: _Statistic
) -> tuple[dict[str, Any], str]:
    """Returns the difference's columns of comparison.csv, and the same values as text."""
    difference = method.summarize_difference(statistic, reference)
    interval_note = _format_interval_note(method)
    values = {
        "reference": reference.name,
        "difference": difference.mean,
        "low": difference.low,
        "high": difference.high,
        "p": difference.p,
        "note": _join_notes(difference.reason, interval_note, _format_warning(method, reference)),
    }
    return values, _join_notes(str(difference), format_p_value(difference.p), interval_note)


def _validate_pairing(method: _Method, reference: _Method) -> None:
    for one_method, other_method in ((method, reference), (reference, method)):
        for test_sets, (study, *_) in one_method.studies_by_test_sets.items():
            if test_sets in other_method.studies_by_test_sets:
                continue
            problem = _describe_fold_mismatch(study, other_method.studies[0])
            if max(len(method.studies_by_test_sets), len(reference.studies_by_test_sets)) > 1:
                problem = (
                    f"No seed of {other_method.name} has the folds of {study.name}, and --seed "
                    "draws the folds. Give both methods the same values of --seed, or vary only "
                    "--weight_seed."
                )
            raise InputError(f"{method.name} and {reference.name} cannot be compared. {problem}")


def _validate_outcomes(study: StudyResults, reference: StudyResults) -> None:
    rows = study.patients.merge(reference.patients, on="patient_id", suffixes=("", "_reference"))
    has_equal_time = np.isclose(rows["time_days"], rows["time_days_reference"])
    has_equal_event = rows["event"] == rows["event_reference"]
    mismatched_ids = rows.loc[~(has_equal_time & has_equal_event), "patient_id"]
    if len(mismatched_ids):
        raise InputError(
            f"{study.name} and {reference.name} cannot be compared. The outcomes of "
            f"{len(mismatched_ids)} patients differ (first: {mismatched_ids.iloc[0]}). "
            "Run both with the same --clinical and --endpoint."
        )


def _describe_fold_mismatch(study: StudyResults, reference: StudyResults) -> str:
    tested_ids, reference_ids = (set().union(*item.test_sets) for item in (study, reference))
    design, reference_design = _describe_folds(study), _describe_folds(reference)
    if mismatched_ids := tested_ids ^ reference_ids:
        first_id = min(mismatched_ids)
        name = study.name if first_id in tested_ids else reference.name
        problem = (
            f"{len(mismatched_ids)} patients have a test risk in only one of them "
            f"(first: {first_id}, in {name})."
        )
    elif design != reference_design:
        problem = f"{study.name} has {design}, but {reference.name} has {reference_design}."
    else:
        problem = "They assign the same patients to different test folds."
    return f"{problem} Train both on one study's splits.csv, as with --splits."


def _describe_folds(study: StudyResults) -> str:
    is_external = study.scored_folds.ensemble_folds
    return "an external cohort" if is_external else f"{len(study.test_sets)} folds"


def _get_test_ids(fold: ScoredFold) -> tuple[str, ...]:
    return tuple(fold.test["patient_id"])


def _format_interval_note(method: _Method) -> str:
    return "conditional on the fitted models" if len(method.scored_folds.folds) == 1 else ""


def _format_warning(*methods: _Method) -> str:
    is_optimistic = any(study.is_optimistic for method in methods for study in method.studies)
    return OPTIMISTIC_WARNING if is_optimistic else ""


def _join_names(studies: Iterable[StudyResults]) -> str:
    return ", ".join(dict.fromkeys(study.name for study in studies))


def _join_notes(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
