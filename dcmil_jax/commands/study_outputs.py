"""What `run` and `predict` write and return."""

import dataclasses
import importlib.util
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from dcmil_jax.clinical.cohort import write_cohort
from dcmil_jax.report.inputs import FIGURE_NAMES, ReportInputs
from dcmil_jax.runtime import files

logger = logging.getLogger(__name__)

_RESULT_FILES = (
    *("report.html", "metrics.json", "predictions.csv", "fold_predictions.csv"),
    *("survival.csv", "cohort.csv", "excluded.csv"),
)
RESULT_OUTPUTS = (*_RESULT_FILES, "figures", "config.json", "work")
RESULT_PATTERNS = (*_RESULT_FILES, *(f"figures/{name}.p[nd][gf]" for name in FIGURE_NAMES))
"""The files that new results replace, also where they have no counterpart."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyResult:
    out: Path
    """The output directory."""
    predictions: pd.DataFrame
    excluded: pd.DataFrame
    survival: pd.DataFrame | None = None
    """The content of survival.csv."""
    curves: pd.DataFrame | None = None
    """The content of curves.csv."""
    sweep: pd.DataFrame | None = None
    """The content of sweep.csv."""
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    report: Path | None = None
    recalibrated_model: Path | None = None
    """The model directory that `--recalibrate` wrote."""
    summary: str = ""

    def __str__(self) -> str:
        lines = [self.summary] if self.summary else []
        lines.append(f"Risks of {len(self.predictions)} patients: {self.out / 'predictions.csv'}")
        if len(self.excluded):
            lines.append(
                f"{len(self.excluded)} excluded, with reasons: {self.out / 'excluded.csv'}"
            )
        if self.recalibrated_model:
            lines.append(
                f"Recalibrated model: {self.recalibrated_model}. The other results are from before "
                "recalibration."
            )
        if self.report:
            lines.append(f"Report: {self.report.resolve()}")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class FoldJobResult:
    """The result of `run` with `fold`."""

    out: Path
    fold_index: int

    def __str__(self) -> str:
        return (
            f"Fold {self.fold_index} is trained in {self.out}. After the last fold, run the same "
            "command without --fold for the report."
        )


def add_outcomes(predictions: pd.DataFrame, patients: pd.DataFrame) -> pd.DataFrame:
    """Adds `time_days` and `event` (1 or 0) where they are known."""
    outcomes = patients[["patient_id", "time_days", "event"]].astype({"event": "Int64"})
    return predictions.merge(outcomes, on="patient_id", how="left")


def write_predictions(
    directory: Path,
    predictions: pd.DataFrame,
    fold_predictions: pd.DataFrame,
    survival_curves: pd.DataFrame,
) -> None:
    files.write_csv(directory / "fold_predictions.csv", fold_predictions)
    files.write_csv(directory / "predictions.csv", predictions)
    if len(survival_curves):
        files.write_csv(directory / "survival.csv", survival_curves)


def write_results(
    inputs: ReportInputs, survival_curves: pd.DataFrame, directory: Path, output_directory: Path
) -> StudyResult:
    """Writes the tables and, where scikit-survival is installed, the statistics and the report.

    `directory` is the staging directory of `output_directory`.
    """
    write_cohort(directory, inputs.patients, inputs.excluded)
    write_predictions(directory, inputs.predictions, inputs.fold_predictions, survival_curves)
    result = StudyResult(
        out=output_directory,
        predictions=inputs.predictions,
        excluded=inputs.excluded,
        survival=survival_curves,
        curves=inputs.training_history,
        sweep=inputs.sweep_table,
    )
    if importlib.util.find_spec("sksurv") is None:
        logger.warning(
            "The statistics and the report need scikit-survival. Where it is installed, run the "
            "same command with --precision=%s: nothing is trained again.",
            inputs.config["hardware"]["precision"],
        )
        return result
    from dcmil_jax.report.writing import write_report

    report = write_report(inputs, directory)
    return dataclasses.replace(
        result,
        metrics=report.metrics,
        tables=report.tables,
        figures=report.figures,
        report=output_directory / report.path.name,
        summary=report.summary,
    )
