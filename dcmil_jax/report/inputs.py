"""The inputs of a report. This module imports neither scikit-survival nor Matplotlib."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from dcmil_jax.config import CohortConfig, ReportConfig, SplitConfig
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.evaluation.covariate_models import CovariateModels

FIGURE_NAMES = (
    "patient_flow",
    "kaplan_meier",
    "cumulative_incidence",
    "roc",
    "auc_over_time",
    "calibration",
    "decision_curve",
    "forest",
    "concordance",
    "training_curves",
)
"""The stems of the files that a report may write to `figures/`."""
_NO_CALIBRATOR_REASON = "an imported checkpoint gives raw risks, with no groups or probabilities"
_NO_VALIDATION_REASON = "it needs validation patients, and --protocol=fixed_epochs has none"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportInputs:
    """A cross-validated study, or the evaluation of a frozen model (`is_external`)."""

    is_external: bool
    cohort_config: CohortConfig
    split_config: SplitConfig
    report_config: ReportConfig
    config: dict[str, Any]
    """The content of config.json. Only `settings`, with "(file)" for each path, and `versions`
    may be shown."""
    endpoint: str | None
    """OS, DSS or PFI. None if it is not known, and the report then names `outcome_columns`."""
    outcome_columns: tuple[str, ...]
    """The clinical table's columns of status and time."""
    training_overlap: Literal["none", "unknown", "likely", "known"] = "none"
    """If `is_external`, whether the input included training patients.

    "unknown": no file matched a training file, but the model holds no ids. "likely": the patients
    are probably from the training cohort, and cannot be identified. "known": training patients
    were found, and are excluded.
    """
    patients: pd.DataFrame
    """patient_id,time_days,event,label,site, and any `competing` and `stratum`."""
    columns: pd.DataFrame
    """The --covariates and --subgroups columns, indexed by patient_id."""
    excluded: pd.DataFrame
    """patient_id,slide_id,reason."""
    fold_predictions: pd.DataFrame
    """patient_id,fold,role,risk. Each risk is standardized by its fold's calibrator."""
    calibrators: Mapping[int, RiskCalibrator]
    """By fold index. Empty for an imported checkpoint."""
    predictions: pd.DataFrame
    """The content of predictions.csv."""
    training_history: pd.DataFrame
    """The content of curves.csv. Empty if nothing was trained in epochs."""
    slide_table: pd.DataFrame | None
    """slide_id,status,mpp,tiles,reason."""
    qc_directory: Path | None
    """Contains <slide_id>.jpg thumbnails. The page omits them: they may show a slide's label."""
    heatmaps: Sequence[tuple[str, Path]]
    """Captions and PNG files."""
    encoder_description: str | None
    """The result of the encoder's `get_description`. None for given features."""
    is_encoder_trained: bool
    """Whether Curriculum I trained the encoder."""
    training_flags: dict[str, Any]
    """The value of each flag that the model was trained with. Empty for an imported checkpoint.

    The tile flags describe the tiles that were encoded, and `model` is a name or an import string.
    """
    branch_predictions: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    """For each magnification that Curriculum I trained: `fold_predictions` of that branch alone."""
    sweep_table: pd.DataFrame | None = None
    """The content of sweep.csv."""
    covariate_models: CovariateModels | None = None
    """The saved models that gave clinical_risk and combined_risk in `fold_predictions`."""
    filtered_patient_count: int = 0
    """The number of patients outside --where."""
    has_unknown_source_patients: bool = False
    """Whether the model of --start_from lacks the ids of its training patients."""

    @property
    def has_validation_patients(self) -> bool:
        """Whether the model had held-out patients, on which survival probabilities depend."""
        return bool(self.calibrators) and self.training_flags.get("protocol") != "fixed_epochs"

    @property
    def has_probabilities(self) -> bool:
        return self.has_validation_patients or "recalibration_patients" in self.training_flags

    @property
    def missing_validation_reason(self) -> str | None:
        """The `reason` of a statistic that needs validation patients, if there are none."""
        if self.has_validation_patients:
            return None
        return _NO_VALIDATION_REASON if self.calibrators else _NO_CALIBRATOR_REASON

    @property
    def training_patient_count(self) -> int:
        """The number of scored patients who are known to be training patients."""
        if "seen_in_training" not in self.predictions:
            return 0
        return int(self.predictions["seen_in_training"].eq(True).sum())

    @property
    def is_optimistic(self) -> bool:
        """Whether checkpoints were selected on the reported patients."""
        return not self.is_external and self.split_config.protocol == "paper"
