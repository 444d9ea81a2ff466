"""The items of the TRIPOD+AI checklist (Collins et al., 2024) that a study's outputs can fill."""

import pandas as pd

from dcmil_jax.report import text
from dcmil_jax.report.results import Evaluation

AUTHOR_ITEMS = (
    "title, abstract, background and objectives (1 to 4); data sources, setting, eligibility and "
    "treatments (5, 6); assessment of the outcome and the predictors (8b, 8c, 9a, 9c); the reason "
    "for the sample size (10); differences between development and evaluation data (16, 20c); "
    "ethics, open science and patient involvement (17 to 19); and the discussion (25 to 27)"
)


def create_tripod_table(evaluation: Evaluation) -> pd.DataFrame:
    """Returns item,topic,content."""
    inputs, metrics = evaluation.inputs, evaluation.metrics
    covariates, horizon = text.format_covariates(inputs), text.format_horizon(inputs)
    sample = f"{metrics['patients']:,} patients with {metrics['events']:,} events"
    missing_data = "Patients without an outcome or usable images were excluded."
    if covariates:
        missing_data += (
            " In the clinical and combined models, a missing covariate counted as the training "
            "mean. The adjusted hazard ratio used complete cases."
        )
    output = "A risk score"
    if inputs.calibrators:
        output += ", and two risk groups split at a median that was fixed before testing"
    if inputs.has_probabilities:
        output += f". Also survival probabilities, by month and at {horizon}"
    updating = "The model was not updated."
    if patient_count := inputs.training_flags.get("recalibration_patients"):
        updating = f"The slope and the baseline hazard were refitted on {patient_count:,} patients."
    imbalance = "The survival loss takes all patients, without resampling."
    if inputs.is_encoder_trained:
        imbalance += " The encoder's loss weights the two risk labels equally."
    sites, subgroups = metrics["sites"], list(metrics["subgroups"])
    items = [
        ("7", "Data preparation", "See Methods, and the reasons for exclusion under Patients."),
        ("8a", "Outcome", f"The {text.format_endpoint(inputs)}, with a horizon of {horizon}."),
        ("9b", "Predictors", f"Slide images{f', with {covariates}' if covariates else ''}."),
        ("10", "Sample size", f"{sample}."),
        ("11", "Missing data", missing_data),
        ("12a", "Use of the data", f"By {text.format_design(evaluation)}."),
        ("12b, 12c", "Model building", "See Methods and Settings."),
        (
            "12d, 23b",
            "Heterogeneity between clusters",
            f"Results within hospitals ({sites['count']}) are reported."
            if sites
            else "Not assessed: the hospitals are unknown.",
        ),
        ("12e, 23a", "Performance", "Discrimination, calibration and net benefit: see the tables."),
        ("12f, 24", "Model updating", updating),
        ("13", "Class imbalance", imbalance),
        (
            "14",
            "Fairness",
            f"Performance is reported by {text.join_items(subgroups)}."
            if subgroups
            else "Not assessed. Name columns such as sex with --subgroups.",
        ),
        ("15", "Model output", f"{output}."),
        ("20a, 20b", "Participants", "See the flow diagram and the table under Patients."),
        ("21", "Patients in each analysis", "See the table of folds, and each section's counts."),
        ("22", "Model specification", "The model directory holds all weights and coefficients."),
    ]
    return pd.DataFrame(items, columns=["item", "topic", "content"])
