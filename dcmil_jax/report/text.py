"""Phrases that describe a study, and its main results for the terminal."""

from collections.abc import Iterable
from typing import Any

from dcmil_jax.evaluation.calibrator import find_patients_without_risk
from dcmil_jax.evaluation.estimates import Summary, format_p_value
from dcmil_jax.evaluation.folds import OPTIMISTIC_WARNING
from dcmil_jax.evaluation.hazards import HazardRatio
from dcmil_jax.report.inputs import ReportInputs
from dcmil_jax.report.results import Evaluation

DAYS_PER_YEAR = 365
_ENDPOINT_NAMES = {
    "OS": "overall survival",
    "DSS": "disease-specific survival",
    "PFI": "progression-free interval",
}
_DESIGNS_BY_OVERLAP = {
    "none": "external validation",
    "unknown": "external validation",
    "likely": "evaluation on probable training patients",
    "known": "evaluation after excluding training patients",
}
_NOTES_BY_OVERLAP = {
    "none": "",
    "unknown": "No file matched a training file, but the model holds no ids, so overlap with its "
    "training patients cannot be excluded.",
    "likely": "These patients are probably from the training cohort, and those that the model was "
    "trained on cannot be identified. The results are not independent, and may be optimistic.",
    "known": "Training patients were among the input, and are excluded from every statistic. The "
    "rest may come from the same cohort, so this is not an independent validation.",
}
_UNKNOWN_SOURCE_NOTE = (
    "Training started from a model that holds no ids. Patients whose files it knew were excluded, "
    "but other overlap with its training patients cannot be ruled out."
)


def join_items(items: Iterable[Any]) -> str:
    """Returns "A, B and C"."""
    *leading_items, last_item = map(str, items)
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def format_horizon(inputs: ReportInputs) -> str:
    years = inputs.cohort_config.horizon_years
    return "1 year" if years == 1 else f"{years:g} years"


def format_covariates(inputs: ReportInputs) -> str:
    """Returns "age and stage", or "" without covariates."""
    names = dict.fromkeys(inputs.report_config.covariates)
    return join_items(names) if names else ""


def format_follow_up(median_days: float | None) -> str:
    return "not reached" if median_days is None else f"{median_days / DAYS_PER_YEAR:.1f} years"


def format_endpoint(inputs: ReportInputs) -> str:
    """Returns the endpoint's name if it is known, and else the names of its columns."""
    if inputs.endpoint:
        return _ENDPOINT_NAMES[inputs.endpoint]
    if not inputs.outcome_columns:
        return "time to event"
    return f"time to event (columns {join_items(inputs.outcome_columns)})"


def capitalize_first_letter(text: str) -> str:
    """Unlike `str.capitalize`, keeps the case of column names within `text`."""
    return text[:1].upper() + text[1:]


def format_title(evaluation: Evaluation) -> str:
    is_external = evaluation.inputs.is_external
    return capitalize_first_letter(format_design(evaluation)) if is_external else "Survival study"


def format_overlap(inputs: ReportInputs) -> str:
    """Returns what is known of another model's training patients in the input; "" if none is."""
    if inputs.has_unknown_source_patients:
        return _UNKNOWN_SOURCE_NOTE
    return _NOTES_BY_OVERLAP[inputs.training_overlap] if inputs.is_external else ""


def format_pooling(inputs: ReportInputs) -> str:
    """Returns a caveat if a stratified model is evaluated without strata, and otherwise ""."""
    strata = inputs.training_flags.get("strata")
    if not strata or inputs.cohort_config.strata:
        return ""
    return (
        f"The model's risks are comparable only within one {strata}. The table has no such column, "
        "so these results hold only if all patients share one."
    )


def format_design(evaluation: Evaluation) -> str:
    """Names the validation design from the folds themselves, since --splits may define any."""
    if evaluation.inputs.is_external:
        return _DESIGNS_BY_OVERLAP[evaluation.inputs.training_overlap]
    fold_count = len(evaluation.folds.folds)
    if fold_count == 1:
        return "one split into training and test patients"
    test_patient_count = len(evaluation.patients)
    repeat_count, remainder = divmod(len(evaluation.folds.test_rows), test_patient_count)
    fold_predictions = evaluation.inputs.fold_predictions
    unscored_count = len(find_patients_without_risk(fold_predictions))
    patient_count = fold_predictions["patient_id"].nunique() - unscored_count
    if remainder or fold_count % repeat_count or test_patient_count < patient_count:
        return f"{fold_count} splits into training and test patients"
    design = f"{fold_count // repeat_count}-fold cross-validation"
    return f"{design}, repeated {repeat_count} times" if repeat_count > 1 else design


def _format_main_results(evaluation: Evaluation) -> dict[str, str]:
    """Returns the main results by label, each with its 95% interval."""
    metrics = evaluation.metrics
    findings = {
        "C-index": _format_with_p_value(
            metrics["c_index"], "against chance,", metrics["c_index"].p
        ),
        f"AUC at {format_horizon(evaluation.inputs)}": str(metrics["auc"]),
        "Hazard ratio, high vs low risk": _format_with_p_value(
            metrics["hazard_ratio"], "log-rank", metrics["logrank"].p
        ),
    }
    if sites := metrics["sites"]:
        findings["C-index of hospital alone"] = str(sites["c_index_alone"])
        findings["C-index within hospitals"] = str(sites["c_index_within"])
    if covariates := metrics["covariates"]:
        findings["Adjusted hazard ratio per SD"] = _format_with_p_value(
            covariates["hazard_ratio"], "likelihood ratio", covariates["likelihood_ratio"].p
        )
        names = format_covariates(evaluation.inputs)
        findings[f"C-index of {names}"] = str(covariates["c_index_alone"])
        findings["C-index of the combined model"] = str(covariates["c_index_combined"])
    return findings


def format_summary(evaluation: Evaluation) -> str:
    """Returns the lines that a command prints."""
    metrics = evaluation.metrics
    lines = [
        f"{metrics['patients']:,} patients, {metrics['events']:,} events; "
        f"{format_design(evaluation)}; 95% intervals",
        f"Endpoint: {format_endpoint(evaluation.inputs)}",
    ]
    if strata := evaluation.inputs.cohort_config.strata:
        lines.append(f"Patients are compared only within each {strata}.")
    if pooling_note := format_pooling(evaluation.inputs):
        lines.append(pooling_note)
    if overlap_note := format_overlap(evaluation.inputs):
        lines.append(overlap_note)
    if evaluation.inputs.is_optimistic:
        lines.append(f"These results are {OPTIMISTIC_WARNING}.")
    findings = _format_main_results(evaluation)
    label_length = max(map(len, findings))
    lines += [f"  {label:{label_length}}  {value}" for label, value in findings.items()]
    return "\n".join(lines)


def _format_with_p_value(
    result: Summary | HazardRatio, test_name: str, p_value: float | None
) -> str:
    return str(result) if p_value is None else f"{result}; {test_name} {format_p_value(p_value)}"
