"""Generates the report's Methods paragraph from the settings of a study."""

from collections.abc import Iterator, Mapping
from typing import Any

from dcmil_jax import registry
from dcmil_jax.clinical.categories import MIN_LEVEL_SIZE
from dcmil_jax.evaluation.metrics import METRICS
from dcmil_jax.report.inputs import ReportInputs
from dcmil_jax.report.results import Evaluation
from dcmil_jax.report.text import (
    DAYS_PER_YEAR,
    format_covariates,
    format_design,
    format_endpoint,
    format_horizon,
    format_overlap,
    join_items,
)

_SAMPLING_MODELS = registry.SURVIVAL_MODELS.keys() - {"ridge"}
_CITED_PACKAGES = ("dcmil-jax", "jax", "scikit-survival")


def format_methods(evaluation: Evaluation) -> str:
    inputs = evaluation.inputs
    if inputs.training_flags:
        sentences = [*_describe_features(inputs), *_describe_survival_model(inputs.training_flags)]
    else:
        sentences = ["Risks came from an imported DC-MIL checkpoint (Tu et al., 2022)."]
        if not inputs.is_external:
            sentences.append("Each patient was scored by that of the fold that held them out.")
    if inputs.training_flags.get("start_from"):
        sentences.append(
            "Each survival model was averaged with one that started from the weights of another "
            "study's model, whose known training patients were excluded."
        )
    if strata := inputs.training_flags.get("strata"):
        sentences.append(
            f"The Cox loss, the cut-off and the baseline hazard were stratified by {strata}."
        )
    sentences += _describe_design(evaluation)
    if inputs.calibrators:
        sentences += _describe_model_selection(inputs)
    if patient_count := inputs.training_flags.get("recalibration_patients"):
        sentences.append(f"The probabilities were later refitted on {patient_count:,} patients.")
    sentences += _describe_statistics(evaluation)
    sentences.append(_describe_software(inputs.config["versions"]))
    return " ".join(sentences)


def _describe_features(inputs: ReportInputs) -> Iterator[str]:
    if inputs.encoder_description is None:
        yield "Each slide was represented by precomputed features."
        return
    flags = inputs.training_flags
    resolutions = [f"{flags['mpp'] * 2**index:g}" for index in range(flags["magnifications"])]
    yield (
        f"Tissue was cut into non-overlapping tiles of {flags['tile_px'] * flags['mpp']:g} µm "
        f"with at least {flags['min_tissue']:.0%} tissue, each read at {join_items(resolutions)} "
        "µm a pixel."
    )
    if flags.get("normalise_stain"):
        yield "Each slide's optical density was scaled to a common strength in each colour."
    # A user's description may be empty, or may lack its full stop.
    if description := inputs.encoder_description.strip():
        yield description if description.endswith(".") else f"{description}."
    encoder_name = flags["tile_features"] or ""
    if registry.is_import_string(encoder_name):
        yield f"The encoder was implemented by {encoder_name}."
    if inputs.is_encoder_trained:
        options = _describe_options(
            flags,
            saliency_guidance="saliency guidance",
            hierarchical_transfer="hierarchical transfer",
            augment="random flips and rotations",
            stain_jitter="stain jitter",
        )
        yield (
            f"In each fold this encoder (derived from ResNet-18, width {flags['width']}) was "
            f"trained on instances of {flags['instance_size']} tiles to predict an event within "
            f"{DAYS_PER_YEAR * flags['horizon_years']:g} days, for "
            f"{join_items(flags['encoder_epochs'])} epochs a magnification{options}."
        )
        if flags["magnifications"] > 1:
            yield from _describe_departures(flags)


def _describe_departures(flags: Mapping[str, Any]) -> Iterator[str]:
    """A model of release 0.1.0 records neither flag, and followed the paper in both."""
    if flags["saliency_guidance"] and not flags.get("mask_pixels", True):
        yield "Unlike in the paper, saliency weighted the last feature map and not the pixels."
    if flags["hierarchical_transfer"] and not flags.get("freeze_layers", True):
        yield "Unlike in the paper, no inherited layer was frozen."


def _describe_survival_model(flags: Mapping[str, Any]) -> Iterator[str]:
    model_name = flags["model"]
    if flags.get("sweep"):
        grid = [clause.replace("=", " of ").replace("|", ", ") for clause in flags["sweep"]]
        yield (
            f"The survival model was {model_name}, with the settings that are listed here. Each "
            "fold chose, by the C-index of its validation patients, from "
            f"the grid: {'; '.join(grid)}."
        )
        return
    if model_name == "dcmil":
        options = _describe_options(
            flags,
            soft_bag=f"a soft bag of {flags['soft_bag_size']} instances",
            self_attention="constrained self-attention",
            contrast="two-tier contrastive learning",
            mean_path="a linear term of the bag's mean",
            sub_bag_size="random sub-bags",
        )
        optimizer = "SGD" if flags["optimizer"] == "sgd" else "AdamW"
        yield (
            "The DC-MIL survival model (Tu et al., 2022) was trained on the Cox loss "
            f"({flags['ties'].capitalize()}'s ties) for {flags['epochs']} epochs, by {optimizer} "
            f"at a rate of {flags['learning_rate']:g} on batches of {flags['batch_size']} "
            f"patients{options}."
        )
        if flags["contrast"]:
            yield f"The contrastive loss had weight {flags['contrast_weight']:g}."
    elif model_name in registry.SURVIVAL_MODELS:
        yield f"The survival model was {model_name}, with the settings that are listed here."
    else:
        # A user's model may ignore every training flag, so none is stated.
        yield f"The survival model was a custom one, implemented by {model_name}."
    if model_name in _SAMPLING_MODELS and flags["sub_bag_size"] and flags.get("max_bag_size"):
        yield (
            f"Training took a fixed sample of {max(flags['max_bag_size'], flags['sub_bag_size'])} "
            "instances from any larger bag."
        )
    if flags["ensemble_size"] > 1:
        yield f"The risks of {flags['ensemble_size']} such models were averaged."


def _describe_design(evaluation: Evaluation) -> Iterator[str]:
    inputs = evaluation.inputs
    split_config, filters = inputs.split_config, inputs.cohort_config.where
    restriction = f" (restricted to {join_items(filters)})" if filters else ""
    yield (
        f"The endpoint was {format_endpoint(inputs)}, assessed in {len(evaluation.patients):,} "
        f"patients{restriction} by {format_design(evaluation)}."
    )
    if inputs.is_external:
        if overlap_note := format_overlap(inputs):
            yield overlap_note
        if (model_count := len(evaluation.folds.ensemble_folds)) > 1:
            yield f"The risk was the mean over {model_count} frozen models."
    elif split_config.splits:
        yield "The folds were read from a file (--splits)."
    else:
        is_grouped = split_config.group_by_site
        constraint = "kept each hospital together" if is_grouped else "were stratified by label"
        yield f"Folds were drawn by patient and {constraint} (seed {split_config.seed})."


def _describe_model_selection(inputs: ReportInputs) -> Iterator[str]:
    flags = inputs.training_flags
    if not inputs.has_validation_patients:
        yield (
            "Each fold trained on all patients outside its test set and kept the last epoch. The "
            "scale of the risk and the median cut-off between risk groups came from those patients."
        )
        return
    fitted_values = [
        "the scale of the risk",
        "the median cut-off between risk groups",
        "the baseline hazard",
    ]
    # Whether a user's model selects checkpoints is unknown.
    if flags["model"] in registry.SURVIVAL_MODELS:
        fitted_values.insert(0, "checkpoints")
    subject = join_items(fitted_values).capitalize()
    if inputs.is_optimistic:
        yield f"{subject} were chosen on the reported patients, so all results are optimistic."
        return
    if inputs.is_external and inputs.training_overlap in ("unknown", "likely"):
        yield f"{subject} came from the validation patients of the model's study."
    else:
        yield f"{subject} came from validation patients, never from the reported ones."
    if flags["rotations"] > 1 and flags["protocol"] != "paper":
        yield (
            f"In each fold, the survival models of up to {flags['rotations']} rotated validation "
            "splits were averaged."
        )
    yield (
        "Survival probabilities came from a Cox model of held-out risks, whose slope was shrunk by "
        "its standard error."
    )


def _describe_statistics(evaluation: Evaluation) -> Iterator[str]:
    horizon = format_horizon(evaluation.inputs)
    metric_descriptions = [metric.format_description(horizon) for metric in METRICS]
    yield f"The risks were evaluated by {join_items(metric_descriptions)}."
    if strata := evaluation.inputs.cohort_config.strata:
        yield f"Comparable pairs, risk sets and censoring weights stayed within each {strata}."
    yield "Censoring weights were Kaplan-Meier estimates from the test patients of each fold."
    if evaluation.inputs.has_probabilities:
        yield (
            "Survival probabilities were assessed by Brier scores, the calibration slope, the "
            "ratio of observed to expected events, and a decision curve."
        )
    if evaluation.metrics["cumulative_incidence"]:
        yield (
            "Deaths from other causes were censored, and cumulative incidence was estimated by "
            "the Aalen-Johansen method."
        )
    if evaluation.inputs.calibrators:
        yield (
            "Risk groups were assessed by the log-rank test and a Cox model with Grambsch and "
            "Therneau's test."
        )
    if (variance_inflation := evaluation.folds.variance_inflation) > 1:
        yield (
            "Metrics were averaged over folds. Since folds share training patients, sampling "
            f"variances were multiplied by {variance_inflation:g} for 95% intervals and two-sided "
            f"p-values, and by {evaluation.folds.group_variance_inflation:.2f} for risk groups."
        )
    else:
        yield "The 95% intervals and two-sided p-values are conditional on the fitted model."
    if evaluation.metrics["sites"]:
        yield (
            "The hospital baseline was a ridge Cox model fitted outside each test fold, and "
            "hazard ratios within hospitals came from stratified Cox models."
        )
    if evaluation.metrics["subgroups"]:
        yield "Interactions were tested by the likelihood ratio, stratified by subgroup."
    if covariates := evaluation.metrics["covariates"]:
        names = format_covariates(evaluation.inputs)
        if covariates["hazard_ratio"].ratio is None:
            yield f"The risk could not be adjusted for {names}."
        else:
            yield (
                f"The risk was adjusted for {names} in a Cox model of the "
                f"{covariates['patients']:,} patients with complete values, whose likelihood ratio "
                f"tested its added value. Levels of fewer than {MIN_LEVEL_SIZE} patients, if any, "
                "were merged."
            )
        yield (
            f"The clinical model was a ridge Cox model of {names}, fitted without the test "
            "patients, in which a missing value counted as the training mean."
        )
        if covariates["c_index_combined"].mean is not None:
            yield "The combined model added the risk, with a shrunk weight from held-out patients."


def _describe_software(versions: Mapping[str, str]) -> str:
    packages = [f"{name} {versions[name]}" for name in _CITED_PACKAGES if name in versions]
    return f"Software: {join_items(packages)}."


def _describe_options(flags: Mapping[str, Any], **phrases_by_flag: str) -> str:
    """Returns ", with A and B, without C", according to which of the named flags are set."""
    enabled = [phrase for flag, phrase in phrases_by_flag.items() if flags[flag]]
    disabled = [phrase for flag, phrase in phrases_by_flag.items() if not flags[flag]]
    with_clause = f", with {join_items(enabled)}" if enabled else ""
    without_clause = f", without {join_items(disabled)}" if disabled else ""
    return with_clause + without_clause
