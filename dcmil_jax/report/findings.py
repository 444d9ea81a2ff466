"""The first screen of the page: the statements that the results support, with their evidence."""

from collections.abc import Iterator
from typing import NamedTuple

from dcmil_jax.evaluation.estimates import Summary, format_interval, format_p_value
from dcmil_jax.evaluation.survival_curves import estimate_survival
from dcmil_jax.report.results import Evaluation
from dcmil_jax.report.text import format_covariates, format_horizon

_SIGNIFICANCE_LEVEL = 0.05


class Finding(NamedTuple):
    statement: str
    evidence: str


def create_findings(evaluation: Evaluation) -> list[Finding]:
    return [
        _describe_ranking(evaluation),
        *_describe_risk_groups(evaluation),
        *_describe_added_value(evaluation),
        *_describe_sites(evaluation),
        _describe_probabilities(evaluation),
        *_describe_caveats(evaluation),
    ]


def _compare_interval(summary: Summary, null_value: float) -> int | None:
    """Returns 1 for an interval above `null_value`, -1 below, 0 around it, and None without one."""
    if summary.low is None or summary.high is None:
        return None
    return (summary.low > null_value) - (summary.high < null_value)


def _is_significant(p_value: float | None) -> bool:
    return p_value is not None and p_value < _SIGNIFICANCE_LEVEL


def _describe_ranking(evaluation: Evaluation) -> Finding:
    c_index = evaluation.metrics["c_index"]
    statements = {
        1: "The images rank patients better than chance.",
        -1: "The images rank patients worse than chance: higher risks had later events.",
        0: "The images' ranking of patients cannot be told from chance.",
        None: "These patients cannot tell whether the images rank better than chance.",
    }
    strata = evaluation.inputs.cohort_config.strata
    evidence = f"C-index {c_index}" + (f" within each {strata}" if strata else "")
    return Finding(statements[_compare_interval(c_index, 0.5)], evidence)


def _describe_risk_groups(evaluation: Evaluation) -> Iterator[Finding]:
    metrics, patients = evaluation.metrics, evaluation.patients
    if metrics["hazard_ratio"].ratio is None or metrics["logrank_p"] is None:
        return
    is_significant = _is_significant(metrics["logrank_p"])
    statement = f"The two risk groups {'' if is_significant else 'are not shown to '}differ"
    if incidence := metrics["cumulative_incidence"]:
        high, low = (incidence[group]["event"].mean for group in ("high", "low"))
    else:
        high, low = (
            1 - estimate_survival(rows, metrics["horizon_days"]).survival
            for rows in (patients[patients["risk_group"] == name] for name in ("high", "low"))
        )
    if all(value is not None and 0 <= value <= 1 for value in (high, low)):
        statement += (
            f": within {format_horizon(evaluation.inputs)}, {high:.0%} of the high-risk and "
            f"{low:.0%} of the low-risk patients had the event"
        )
    evidence = f"Hazard ratio {metrics['hazard_ratio']}; log-rank "
    yield Finding(f"{statement}.", evidence + format_p_value(metrics["logrank_p"]))


def _describe_added_value(evaluation: Evaluation) -> Iterator[Finding]:
    """The verdict is the likelihood-ratio test's, which has far more power than a gain in C."""
    if not (results := evaluation.metrics["covariates"]):
        return
    names, test = format_covariates(evaluation.inputs), results["likelihood_ratio"]
    if test.p is None:
        yield Finding(f"Whether the images add to {names} cannot be estimated.", test.reason)
        return
    statement = f"The images are not shown to add prognostic information to {names}."
    if _is_significant(test.p):
        statement = f"The images add prognostic information to {names}."
        if results["hazard_ratio"].ratio < 1:
            statement = f"Given {names}, higher image risks had later events."
    evidence = f"Likelihood ratio {format_p_value(test.p)}"
    if results["gain"].mean is not None:
        evidence += (
            f"; C-index {results['c_index_alone'].mean:.3f} without the images and "
            f"{results['c_index_combined'].mean:.3f} with them"
        )
    yield Finding(statement, evidence)


def _describe_sites(evaluation: Evaluation) -> Iterator[Finding]:
    sites = evaluation.metrics["sites"]
    if not sites or sites["c_index_alone"].mean is None or sites["c_index_within"].low is None:
        return
    is_better = _compare_interval(sites["c_index_within"], 0.5) == 1
    verb = "rank" if is_better else "are not shown to rank"
    evidence = (
        f"C-index {sites['c_index_within']} within hospitals, and "
        f"{sites['c_index_alone'].mean:.3f} for the hospital alone"
    )
    if (ratio := sites["hazard_ratio_within"]).ratio is not None:
        evidence += f"; hazard ratio {ratio} within hospitals"
    yield Finding(f"Within one hospital, the images {verb} patients better than chance.", evidence)


def _describe_probabilities(evaluation: Evaluation) -> Finding:
    """Describes the probabilities of survival.csv."""
    name, calibration = "image", evaluation.metrics["calibration"]
    models = evaluation.metrics["models"]
    if evaluation.inputs.covariate_models and not models["combined"]["calibration"]["reason"]:
        name, calibration = "combined", models["combined"]["calibration"]
    if calibration["reason"]:
        return Finding("Survival probabilities cannot be assessed.", calibration["reason"])
    slope, ratio = calibration["slope"], calibration["observed_to_expected"]
    ratio_problems = {1: "predict too few events", -1: "predict too many events"}
    slope_problems = {1: "differ too little between patients", -1: "are too extreme"}
    problems = [
        ratio_problems.get(_compare_interval(ratio, 1.0) or 0),
        slope_problems.get(_compare_interval(slope, 1.0) or 0),
    ]
    verdict = " and ".join(filter(None, problems)) or "are not shown to be miscalibrated"
    ratio_text, slope_text = (
        format_interval(summary.mean, summary.low, summary.high, summary.reason, decimal_count=2)
        for summary in (ratio, slope)
    )
    return Finding(
        f"The {name} model's probabilities at {format_horizon(evaluation.inputs)} {verdict}.",
        f"Observed over expected events {ratio_text}; calibration slope {slope_text}",
    )


def _describe_caveats(evaluation: Evaluation) -> Iterator[Finding]:
    metrics = evaluation.metrics
    if _is_significant(p_value := metrics["proportional_hazards"]["risk"].p):
        yield Finding(
            "The hazard ratio changes with time, so read it as an average.",
            f"Proportional hazards {format_p_value(p_value)}",
        )
    for name, section in metrics["subgroups"].items():
        if _is_significant(p_value := section["interaction"].p):
            yield Finding(
                f"The images' hazard ratio differs by {name}.",
                f"Interaction {format_p_value(p_value)}, not adjusted for the number of tests",
            )
    if metrics["cumulative_incidence"]:
        yield Finding(
            "The probabilities ignore deaths from other causes, and so overstate absolute risk.",
            f"{evaluation.patients['competing'].sum():,} competing deaths",
        )
