"""The caption and the notes of a paper table. They name no path."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.commands.settings import Settings
from dcmil_jax.evaluation.folds import OPTIMISTIC_WARNING
from dcmil_jax.pipeline.redaction import redact_flags
from experiments.tables.cohorts import CohortResults
from experiments.tables.rows import RowOptions, RowResult

NOT_RUN_NOTE = "not run"
_PROTOCOLS = {
    "nested": "checkpoints chosen on validation patients",
    "fixed_epochs": "a fixed number of epochs on all training patients",
    "paper": OPTIMISTIC_WARNING,
}
_TRAINING_LENGTH_FLAGS = ("encoder_epochs", "epochs", "rotations", "ensemble_size")


def describe_cohort(
    result: RowResult, cohort: Cohort, settings: Settings, options: RowOptions
) -> dict[str, str]:
    """Returns phrases by topic. `result` is any row, and `settings` are the user's own."""
    flags, patients = settings.get_flags(), result.patients
    limits = {"epoch": options.max_epochs, "rotation": options.max_rotations}
    training_settings = [
        f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in flags.items()
        if name in _TRAINING_LENGTH_FLAGS and name in settings.explicit_flags
    ]
    return {
        "Patients": f"{len(patients)} with {patients['event'].sum()} events",
        "Endpoint": cohort.endpoint or f"time to event in {' and '.join(cohort.outcome_columns)}",
        "AUC": f"censoring-weighted, at {_format_count(settings.cohort.horizon_years, 'year')}",
        "Patients compared only within": settings.cohort.strata or "",
        "Splits": _describe_splits(result),
        "Protocol": _PROTOCOLS[result.flags["protocol"]],
        "Seed of the weights": str(settings.weight_seed),
        "Caps on training": " and ".join(
            _format_count(limit, noun) for noun, limit in limits.items() if limit
        ),
        "Training of DC-MIL": ", ".join(training_settings),
        "Grid for DC-MIL alone, chosen in each fold on validation patients": ", ".join(
            settings.experiment.sweep
        ),
    }


def _describe_splits(result: RowResult) -> str:
    flags = result.flags
    if flags["splits"]:
        return _format_count(len(result.calibrators), "predefined fold")
    return (
        f"{flags['folds']}-fold cross-validation"
        + " by hospital" * flags["group_by_site"]
        + f", repeated {flags['repeats']} times," * (flags["repeats"] > 1)
        + f" with seed {flags['seed']}"
    )


def _format_count(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"


def create_notes(
    records: Sequence[Mapping[str, Any]], settings: Settings, options: RowOptions
) -> list[str]:
    """Returns the notes of the rows' `records`, and how the rows differ from the paper's."""
    labels_by_note = collections.defaultdict(list)
    for record in records:
        if record["note"] not in ("", NOT_RUN_NOTE):
            labels_by_note[record["note"]].append(record["label"])
    notes = [f"{'; '.join(labels)}: {note}" for note, labels in labels_by_note.items()]
    if settings.paths.features:
        notes.append("Every row starts from the given features, not from its own tile encoder")
    additions = ["a mean path"] * settings.survival.mean_path
    additions += ["sub-bags"] * bool(settings.survival_training.sub_bag_size)
    if additions:
        notes.append(f"DC-MIL has {' and '.join(additions)}, unlike the original method")
    if options.imagenet:
        name = redact_flags({"tile_features": options.imagenet})["tile_features"]
        notes.append(f"Rows with a pretrained ResNet use another one: {name}")
    return notes


def format_descriptions(cohorts: Sequence[CohortResults]) -> list[str]:
    """Returns a sentence for each topic, which names the cohorts where they differ."""
    sentences = []
    for topic in dict.fromkeys(topic for cohort in cohorts for topic in cohort.descriptions):
        phrases = {cohort.name: [cohort.descriptions.get(topic) or "none"] for cohort in cohorts}
        if (text := "; ".join(_merge_texts(phrases))) != "none":
            sentences.append(f"{topic}: {text}.")
    return sentences


def format_notes(cohorts: Sequence[CohortResults]) -> list[str]:
    return [f"{note}." for note in _merge_texts({cohort.name: cohort.notes for cohort in cohorts})]


def _merge_texts(texts_by_cohort: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the distinct texts. One that not all cohorts have is followed by their names."""
    names_by_text = collections.defaultdict(list)
    for name, texts in texts_by_cohort.items():
        for text in texts:
            names_by_text[text].append(name)
    return [
        text if len(names) == len(texts_by_cohort) else f"{text} ({', '.join(names)})"
        for text, names in names_by_text.items()
    ]
