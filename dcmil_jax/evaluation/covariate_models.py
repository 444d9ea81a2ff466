"""Each fold's Cox models of the covariates: alone (clinical), and with the image risk (combined).

Training and prediction use this module, so it must not import scikit-survival. `covariates` is
indexed by patient_id. A missing value, and a level that a model does not know, contribute the
training patients' mean log hazard for that covariate.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcmil_jax.clinical.categories import MIN_LEVEL_SIZE, format_categories, is_continuous
from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation.calibrator import (
    RiskCalibrator,
    compute_patient_predictions,
    get_variance_inflation,
)
from dcmil_jax.evaluation.cox import fit_ridge_cox, fit_shrunk_coefficient, get_outcomes


class NumericEffect(NamedTuple):
    center: float
    scale: float
    coefficient: float
    """The log hazard ratio per `scale`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CovariateModel:
    """A log hazard, relative to the mean training patient. The fields are keys of `model.json`."""

    numeric_effects: dict[str, NumericEffect]
    level_effects: dict[str, dict[str, float]]
    """For each categorical covariate, the log hazard of each level."""
    image_weight: float = 0.0
    """The log hazard ratio per unit of the standardized image risk."""

    @classmethod
    def fit(
        cls, rows: pd.DataFrame, covariates: pd.DataFrame, min_level_size: int = MIN_LEVEL_SIZE
    ) -> Self:
        """Fits a ridge Cox model to patient_id,time_days,event. Rarer levels count as missing."""
        scalings, levels, blocks = {}, {}, {}
        for name, column in covariates.items():
            values = column.reindex(rows["patient_id"])
            if is_continuous(column):
                center, scale = scalings[name] = _compute_rounded_scaling(values)
                blocks[name] = np.nan_to_num((values.to_numpy(float)[:, None] - center) / scale)
                continue
            texts = format_categories(values)
            counts = texts.value_counts().sort_index()
            levels[name] = counts = counts[counts >= min_level_size]
            indicators = counts.index.get_indexer(texts)[:, None] == np.arange(len(counts))
            fractions = counts.to_numpy() / counts.sum()
            blocks[name] = indicators - indicators.any(axis=1, keepdims=True) * fractions
        design_matrix = np.hstack(list(blocks.values()))
        boundaries = np.cumsum([block.shape[1] for block in blocks.values()])
        fitted = np.zeros(0)
        if boundaries[-1]:
            fitted = fit_ridge_cox(design_matrix, *get_outcomes(rows), strata=get_strata(rows))
        coefficients = dict(zip(blocks, np.split(fitted, boundaries[:-1]), strict=True))
        level_effects = {}
        for name, counts in levels.items():
            mean = coefficients[name] @ (counts / counts.sum()).to_numpy(float)
            level_effects[name] = pd.Series(coefficients[name] - mean, counts.index).to_dict()
        return cls(
            numeric_effects={
                name: NumericEffect(*scaling, coefficients[name].item())
                for name, scaling in scalings.items()
            },
            level_effects=level_effects,
        )

    def add_image_risk(self, rows: pd.DataFrame, covariates: pd.DataFrame) -> Self:
        """Fits `image_weight` to held-out patient_id,risk,time_days,event.

        The weight applies to the part of the risk that the covariates do not predict, so shared
        information counts once. It is shrunk, so a risk without signal leaves the model unchanged.
        """
        clinical_risks, image_risks = self.predict_risks(rows, covariates), rows["risk"].to_numpy()
        risks, strata = pd.DataFrame({0: clinical_risks, 1: image_risks}), get_strata(rows)
        deviations = (risks - risks.groupby(strata).transform("mean")).to_numpy()
        (overlap,), *_ = np.linalg.lstsq(deviations[:, :1], deviations[:, 1])
        weight = fit_shrunk_coefficient(
            image_risks - overlap * clinical_risks,
            *get_outcomes(rows),
            offset=clinical_risks,
            variance_inflation=get_variance_inflation(rows),
            strata=strata,
        )
        weight = max(0.0, weight)
        factor = float(1 - weight * overlap)
        return type(self)(
            numeric_effects={
                name: effect._replace(coefficient=factor * effect.coefficient)
                for name, effect in self.numeric_effects.items()
            },
            level_effects={
                name: {level: factor * effect for level, effect in effects.items()}
                for name, effects in self.level_effects.items()
            },
            image_weight=weight,
        )

    def compute_contributions(self, rows: pd.DataFrame, covariates: pd.DataFrame) -> pd.DataFrame:
        """Returns (row, covariate) log hazards, with NaN for a missing value or unknown level."""
        values = covariates.reindex(rows["patient_id"])
        contributions = {
            name: coefficient * (values[name].astype(float) - center) / scale
            for name, (center, scale, coefficient) in self.numeric_effects.items()
        } | {
            name: format_categories(values[name]).map(effects).astype(float)
            for name, effects in self.level_effects.items()
        }
        return pd.DataFrame({name: column.to_numpy() for name, column in contributions.items()})

    def predict_risks(self, rows: pd.DataFrame, covariates: pd.DataFrame) -> NDArray:
        """Returns the log hazard of each of the patient_id,risk `rows`."""
        clinical_risks = self.compute_contributions(rows, covariates).sum(axis=1).to_numpy()
        return clinical_risks + self.image_weight * rows["risk"].to_numpy(float)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        effects = {name: NumericEffect(*item) for name, item in values["numeric_effects"].items()}
        return cls(**{**values, "numeric_effects": effects})


@dataclasses.dataclass(frozen=True)
class CovariateModels:
    """The models of all folds. Each mapping is by name (clinical, combined), and then by fold."""

    models: dict[str, dict[int, CovariateModel]]
    calibrators: dict[str, dict[int, RiskCalibrator]]
    """They map a model's log hazards to survival probabilities."""

    @classmethod
    def fit(
        cls,
        fold_predictions: pd.DataFrame,
        held_out_risks: pd.DataFrame,
        patients: pd.DataFrame,
        covariates: pd.DataFrame,
    ) -> Self:
        """Fits each fold's models to its non-test patients.

        `held_out_risks` is patient_id,fold,risk. There is a combined model only if those rows
        have an event outside the test patients in every fold.
        """
        outcomes = patients.filter(["patient_id", "time_days", "event", "stratum"])
        models: dict[str, dict[int, CovariateModel]] = {"clinical": {}, "combined": {}}
        calibrators: dict[str, dict[int, RiskCalibrator]] = {"clinical": {}, "combined": {}}
        for fold, rows in fold_predictions.groupby("fold"):
            test_ids = rows.loc[rows["role"] == "test", "patient_id"]
            other_outcomes = outcomes[~outcomes["patient_id"].isin(test_ids)]
            training_rows = rows[["patient_id"]].merge(other_outcomes).assign(risk=0.0)
            is_usable = (held_out_risks["fold"] == fold) & np.isfinite(held_out_risks["risk"])
            held_out_rows = held_out_risks[is_usable].merge(other_outcomes, on="patient_id")
            clinical_model = CovariateModel.fit(training_rows, covariates)
            fitted = {"clinical": (clinical_model, training_rows)}
            if held_out_rows["event"].any():
                combined_model = clinical_model.add_image_risk(held_out_rows, covariates)
                fitted["combined"] = (combined_model, held_out_rows)
            for name, (model, model_rows) in fitted.items():
                models[name][int(fold)] = model
                calibrators[name][int(fold)] = RiskCalibrator.from_log_hazards(
                    model_rows.assign(risk=model.predict_risks(model_rows, covariates))
                )
        if len(models["combined"]) < len(models["clinical"]):
            del models["combined"], calibrators["combined"]
        return cls(models, calibrators)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        def parse_field(key: str, item_class: Any) -> dict[str, dict[int, Any]]:
            return {
                name: {int(fold): item_class.from_json(item) for fold, item in items.items()}
                for name, items in values[key].items()
            }

        return cls(
            parse_field("models", CovariateModel), parse_field("calibrators", RiskCalibrator)
        )

    @property
    def numeric_effects(self) -> dict[str, NumericEffect]:
        """Those of the first fold's clinical model. All folds have the same numeric covariates."""
        return next(iter(self.models["clinical"].values())).numeric_effects

    @property
    def levels_by_covariate(self) -> dict[str, set[str]]:
        """The levels that some fold knows."""
        levels: dict[str, set[str]] = {}
        for model in self.models["clinical"].values():
            for name, effects in model.level_effects.items():
                levels.setdefault(name, set()).update(effects)
        return levels

    @property
    def covariate_names(self) -> list[str]:
        return [*self.numeric_effects, *self.levels_by_covariate]

    def add_risks(self, fold_predictions: pd.DataFrame, covariates: pd.DataFrame) -> pd.DataFrame:
        """Adds clinical_risk and, if there is that model, combined_risk to each row."""
        columns = {f"{name}_risk": np.full(len(fold_predictions), np.nan) for name in self.models}
        for name, models in self.models.items():
            for fold, model in models.items():
                mask = fold_predictions["fold"].to_numpy() == fold
                columns[f"{name}_risk"][mask] = model.predict_risks(
                    fold_predictions[mask], covariates
                )
        return fold_predictions.assign(**columns)

    def predict_patients(
        self, fold_predictions: pd.DataFrame, covariates: pd.DataFrame, horizon_days: float
    ) -> pd.DataFrame:
        """Averages the test rows of `add_risks` into patient_id and predictions.csv's columns."""
        test_rows = fold_predictions[fold_predictions["role"] == "test"]
        combined = compute_patient_predictions(
            test_rows.assign(risk=test_rows["combined_risk"]),
            self.calibrators["combined"],
            horizon_days,
        ).set_index("patient_id")
        is_imputed = pd.concat(
            self.models["clinical"][fold]
            .compute_contributions(rows, covariates)
            .set_axis(rows["patient_id"])
            .isna()
            for fold, rows in test_rows.groupby("fold")
        )
        is_imputed = is_imputed.groupby("patient_id").any()
        imputed_names = [";".join(is_imputed.columns[mask]) for mask in is_imputed.to_numpy()]
        columns = {
            "clinical_risk": test_rows.groupby("patient_id")["clinical_risk"].mean(),
            "combined_risk": combined["risk"],
            "combined_survival_probability": combined["survival_probability"],
            "imputed_covariates": pd.Series(imputed_names, is_imputed.index),
        }
        return pd.DataFrame(columns).reset_index()


def _compute_rounded_scaling(values: pd.Series) -> tuple[float, float]:
    """Returns the mean and the standard deviation, rounded at the latter's second digit.

    The exact means of overlapping folds would reveal the values of the patients between them.
    """
    if values.nunique() < MIN_LEVEL_SIZE:
        return 0.0, float(np.finfo(np.float32).max)  # The covariate then has no effect.
    decimal_count = 1 - int(np.floor(np.log10(values.std())))
    return round(float(values.mean()), decimal_count), round(float(values.std()), decimal_count)
