"""Compares the model's risks with clinical factors: hospital, covariates and subgroups.

Each factor is indexed by patient_id, and holds numbers or text, with NaN for a missing value. Each
`evaluate_` function returns one section of metrics.json.
"""

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcmil_jax.clinical.categories import MIN_LEVEL_SIZE, format_categories, is_continuous
from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation.concordance import compute_harrell_c
from dcmil_jax.evaluation.covariate_models import CovariateModel
from dcmil_jax.evaluation.estimates import DIFFERENCE_RANGE, Estimate, NotEstimableError, Summary
from dcmil_jax.evaluation.folds import MIN_GROUP_EVENT_COUNT, ScoredFold, ScoredFolds
from dcmil_jax.evaluation.hazards import (
    ChiSquaredTest,
    HazardRatio,
    estimate_hazard_ratio,
    fit_cox_model,
    run_interaction_test,
    standardize_column,
)

MAX_LEVEL_COUNT = 20
RARE_LEVEL = "(rare values)"
_MAX_RARE_FRACTION = 0.1
_MIN_EVENTS_PER_ADJUSTED_TERM = 5
_MAX_NUMERIC_LEVEL_COUNT = 6


def format_levels(column: pd.Series) -> pd.Series:
    """Returns the non-missing values as text, with `RARE_LEVEL` for those of few patients."""
    levels = format_categories(column.dropna())
    return levels.where(levels.map(levels.value_counts()) >= MIN_LEVEL_SIZE, RARE_LEVEL)


def evaluate_sites(folds: ScoredFolds, sites: pd.Series) -> dict[str, Any]:
    """Returns C within hospitals, C of the hospital code alone, and the model's gain over that."""

    @functools.cache
    def compute_site_c(fold: ScoredFold) -> Estimate:
        if not fold.non_test["event"].any():
            raise NotEstimableError("no event is left to fit the baseline on")
        # The model is not saved, so a small hospital keeps its coefficient.
        model = CovariateModel.fit(fold.non_test, sites.to_frame(), min_level_size=1)
        return compute_harrell_c(
            fold.test.assign(risk=model.predict_risks(fold.test, sites.to_frame()))
        )

    if sites.nunique() < 2:
        site_c = gain = Summary(reason="all patients come from one hospital")
    else:
        baseline_folds = folds.create_baseline_folds()
        site_c = baseline_folds.summarize_statistic(compute_site_c)
        gain = baseline_folds.summarize_statistic(
            lambda fold: compute_harrell_c(fold.test) - compute_site_c(fold), DIFFERENCE_RANGE
        )
    test_sites = sites.reindex(folds.patients["patient_id"])
    return {
        "count": test_sites.nunique(),
        "patients_without_site": int(test_sites.isna().sum()),
        "c_index_within": folds.compute_stratified_c(sites),
        "c_index_alone": site_c,
        "gain": gain,
    }


def evaluate_covariates(folds: ScoredFolds, covariates: pd.DataFrame) -> dict[str, Any]:
    """Returns the risk's hazard ratio adjusted for `covariates`, among the complete cases."""
    rows = folds.patients[folds.patients["patient_id"].isin(covariates.dropna().index)]
    try:
        hazard_ratio, likelihood_ratio, term_ratios = fit_adjusted_model(
            rows, covariates.loc[rows["patient_id"]], folds.variance_inflation
        )
    except NotEstimableError as error:
        hazard_ratio = HazardRatio(reason=str(error))
        likelihood_ratio = ChiSquaredTest(reason=str(error))
        term_ratios = {}
    missing_counts = covariates.reindex(folds.patients["patient_id"]).isna().sum()
    return {
        "patients": len(rows),
        "events": int(rows["event"].sum()),
        "patients_left_out": len(folds.patients) - len(rows),
        "missing": {str(name): int(count) for name, count in missing_counts.items()},
        "hazard_ratio": hazard_ratio,
        "likelihood_ratio": likelihood_ratio,
        "terms": term_ratios,
    }


def evaluate_subgroups(folds: ScoredFolds, column: pd.Series) -> dict[str, Any]:
    """Returns C and the hazard ratio in each of the `MAX_LEVEL_COUNT` largest levels of `column`.

    A numeric column with more than six values is split at its median. The hazard ratios are per
    standard deviation of the risk in the whole cohort, and a test compares them.
    """
    values = column.reindex(folds.patients["patient_id"]).dropna()
    if is_continuous(values) and values.nunique() > _MAX_NUMERIC_LEVEL_COUNT:
        median = values.median()
        levels = (values > median).map({False: f"≤ {median:g}", True: f"> {median:g}"})
    else:
        levels = format_levels(values)
    patients = folds.patients.set_index("patient_id")
    patients = patients.assign(risk=standardize_column(patients["risk"]), level=levels)
    largest_levels = levels.value_counts().index[:MAX_LEVEL_COUNT]
    results_by_level, tested_levels = {}, []
    for level in levels[values.sort_values().index].unique():
        if level not in largest_levels:
            continue
        rows = patients[patients["level"] == level]
        ratio = HazardRatio(reason=f"fewer than {MIN_GROUP_EVENT_COUNT} events")
        if rows["event"].sum() >= MIN_GROUP_EVENT_COUNT:
            ratio = estimate_hazard_ratio(rows, rows["risk"].to_numpy(), folds.variance_inflation)
        if ratio.ratio is not None:
            tested_levels.append(level)
        results_by_level[level] = {
            "patients": len(rows),
            "events": int(rows["event"].sum()),
            "c_index": folds.compute_stratified_c(rows["level"]),
            "hazard_ratio_per_sd": ratio,
        }
    rows = patients[patients["level"].isin(tested_levels)]
    return {
        "groups": results_by_level,
        "interaction": run_interaction_test(
            rows, rows["risk"].to_numpy(), pd.factorize(rows["level"])[0]
        ),
        "missing": len(folds.patients) - len(values),
        "in_smaller_groups": int((~levels.isin(largest_levels)).sum()),
    }


def fit_adjusted_model(
    rows: pd.DataFrame, covariates: pd.DataFrame, variance_inflation: float
) -> tuple[HazardRatio, ChiSquaredTest, dict[str, HazardRatio]]:
    """Fits a Cox model of `covariates` and the risk.

    Returns the risk's hazard ratio, the likelihood-ratio test against the covariates alone, and
    the hazard ratio of each covariate term.
    """
    if rows.empty:
        raise NotEstimableError("no tested patient has all covariates")
    terms = _create_terms(covariates, rows["event"].to_numpy())
    design_matrix = np.column_stack([*terms.values(), standardize_column(rows["risk"])])
    # A column that is collinear with those before it has a zero on the diagonal of R.
    means = pd.DataFrame(design_matrix).groupby(get_strata(rows)).transform("mean").to_numpy()
    r_diagonal = np.diagonal(np.linalg.qr(design_matrix - means).R)
    is_independent = np.abs(r_diagonal) > 1e-7
    if not is_independent[-1]:
        raise NotEstimableError("the risk is constant, or the covariates determine it")
    if not is_independent[:-1].any():
        raise NotEstimableError("the covariates do not vary")
    design_matrix = design_matrix[:, is_independent]
    full_fit = fit_cox_model(rows, design_matrix)
    risk_ratio = full_fit.compute_hazard_ratio(-1, variance_inflation)
    if risk_ratio.ratio is None:
        raise NotEstimableError("the risk's coefficient in the Cox model does not converge")
    nested_fit = fit_cox_model(rows, design_matrix[:, :-1])

    term_ratios = dict.fromkeys(terms, HazardRatio(reason="the other terms determine it"))
    for column_index, name in enumerate(itertools.compress(terms, is_independent)):
        # Only the risk comes from models that share training patients.
        term_ratios[name] = full_fit.compute_hazard_ratio(column_index, variance_inflation=1.0)
    chi_squared = 2 * (full_fit.log_likelihood - nested_fit.log_likelihood)
    return (
        risk_ratio,
        ChiSquaredTest.from_statistic(chi_squared, variance_inflation),
        term_ratios,
    )


def _create_terms(covariates: pd.DataFrame, event: NDArray) -> dict[str, NDArray]:
    """Returns design columns by label: z-scores of numbers, and indicators of levels.

    Raises NotEstimableError, naming a covariate, if the terms and the risk would overfit `event`.
    """
    terms_by_covariate = {
        name: {f"{name}, per SD ({column.std(ddof=0):.3g})": standardize_column(column)}
        if is_continuous(column)
        else _create_level_terms(column, event)
        for name, column in covariates.items()
    }
    terms = dict(itertools.chain.from_iterable(map(dict.items, terms_by_covariate.values())))
    term_count = len(terms) + 1  # One term is the risk.
    if event.sum() < (min_event_count := _MIN_EVENTS_PER_ADJUSTED_TERM * term_count):
        name = max(terms_by_covariate, key=lambda name: len(terms_by_covariate[name]))
        level_count = len(terms_by_covariate[name]) + 1
        raise NotEstimableError(
            f"the adjusted model would overfit: its {term_count} terms need {min_event_count} "
            f"events, and there are {event.sum()}"
            + (f"; merge some of the {level_count} levels of {name}" if level_count > 2 else "")
        )
    return terms


def _create_level_terms(column: pd.Series, event: NDArray) -> dict[str, NDArray]:
    """Returns an indicator of each level but the reference, by label.

    The reference is the first level in alphabetical order that has an event and is at least a
    quarter as frequent as the most frequent such level.
    """
    levels = format_levels(column)
    rare_count = (levels == RARE_LEVEL).sum()
    if rare_count >= MIN_LEVEL_SIZE and rare_count > _MAX_RARE_FRACTION * len(levels):
        raise NotEstimableError(
            f"{column.name} has too many levels to adjust for: {rare_count} of {len(levels)} "
            f"patients are in levels of fewer than {MIN_LEVEL_SIZE}; merge them, or give numbers"
        )
    level_counts = levels.value_counts()
    if event.any():
        level_counts = level_counts[levels[event].unique()]
    candidates = level_counts.index[level_counts >= level_counts.max() / 4]
    reference = min(candidates, key=lambda level: (level == RARE_LEVEL, level))
    return {
        f"{column.name}: {level} vs {reference}": (levels == level).to_numpy(float)
        for level in sorted(set(levels) - {reference})
    }
