"""Measures the type I error, the power and the coverage of the report's headline statistics.

    python -m experiments.null_simulation --clinical=clinical.csv --features=features/ \
        --simulations=1000 [--seed=1] [--folds=3] [--repeats=3] [--group_by_site]

The cohort gives the patients, their hospitals and their mean features. Each simulation draws
outcomes and folds, and refits a ridge Cox model on all non-test patients of every fold, as the
ensemble of a study does. It needs no GPU.

A covariate always affects the hazard. In the null scenario the features do not. In the signal
scenario one direction of them does, more strongly in one half of the patients.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from absl import app, flags
from scipy import stats

from dcmil_jax import cli
from dcmil_jax.bags.feature_files import find_feature_files, open_feature_files
from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.clinical.splits import Fold, create_folds
from dcmil_jax.commands.settings import Settings, create_settings
from dcmil_jax.config import SplitConfig
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation import hazards
from dcmil_jax.evaluation.clinical_factors import fit_adjusted_model
from dcmil_jax.evaluation.concordance import compute_harrell_c
from dcmil_jax.evaluation.cox import fit_ridge_cox, get_outcomes
from dcmil_jax.evaluation.estimates import Summary
from dcmil_jax.evaluation.folds import ScoredFolds
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.upstream_formats.features import convert_feature_file
from dcmil_jax.upstream_formats.split_workbooks import read_any_splits
from experiments.simulated_outcomes import simulate_outcomes

_RIDGE_PENALTY = 300.0
_COMPONENT_COUNT = 32
_COVARIATE_EFFECT = 0.5
_SIGNAL_EFFECTS = (0.2, 0.8)
"""The log hazard ratio per standard deviation of the signal, in each half of the patients."""


@dataclasses.dataclass(frozen=True)
class Simulator:
    patients: pd.DataFrame
    """patient_id,site, sorted by patient_id."""
    components: np.ndarray
    """(patient, component): the result of `compute_components`."""
    split_config: SplitConfig

    def run_simulations(self, simulation_count: int, has_signal: bool) -> pd.DataFrame:
        """Returns statistic,value,low,high,p for each statistic of each simulation."""
        rng = np.random.default_rng([self.split_config.seed, has_signal])
        splits = self.split_config.splits
        split_table = read_any_splits(splits) if splits else None
        patient_count, records = len(self.patients), []
        # The reference model of the paired difference lacks component 1, and so half the signal.
        signal = stats.zscore(stats.zscore(self.components[:, :2]).sum(axis=1))
        with create_progress_bar("Simulations", simulation_count, "simulation") as progress_bar:
            for _ in range(simulation_count):
                covariate = rng.normal(size=patient_count)
                subgroup = rng.integers(2, size=patient_count)
                effects = has_signal * np.take(_SIGNAL_EFFECTS, subgroup)
                outcomes = simulate_outcomes(_COVARIATE_EFFECT * covariate + effects * signal, rng)
                patients = self.patients.assign(**outcomes, covariate=covariate, subgroup=subgroup)
                config = dataclasses.replace(self.split_config, seed=int(rng.integers(2**31)))
                folds, _ = create_folds(patients, config, split_table)
                for name, result in self._compute_statistics(patients, folds).items():
                    value = result.mean if isinstance(result, Summary) else None
                    fields = {"statistic": name, "value": getattr(result, "ratio", value)}
                    records.append(vars(result) | fields)
                progress_bar.update()
        return pd.DataFrame(records)[["statistic", "value", "low", "high", "p"]]

    def _compute_statistics(
        self, patients: pd.DataFrame, folds: Sequence[Fold]
    ) -> dict[str, Summary | hazards.HazardRatio | hazards.ChiSquaredTest]:
        predictions = _cross_validate(patients, self.components, folds)
        scored_folds = ScoredFolds.from_predictions(predictions, patients)
        rows = scored_folds.patients[["patient_id", "risk"]].merge(patients, on="patient_id")
        risks, is_high_risk = hazards.standardize_column(rows["risk"]), rows["risk"].to_numpy() > 0
        inflation = scored_folds.variance_inflation
        group_inflation = scored_folds.group_variance_inflation
        logrank_test = hazards.run_logrank_test(rows, is_high_risk, group_inflation)
        return {
            "C": scored_folds.summarize_statistic(lambda fold: compute_harrell_c(fold.test)),
            "Paired difference in C": scored_folds.summarize_difference(
                compute_harrell_c, "risk", "reference_risk"
            ),
            "Log-rank": logrank_test,
            "Log-rank, conditional": dataclasses.replace(
                logrank_test, p=logrank_test.conditional_p
            ),
            "Likelihood ratio": fit_adjusted_model(rows, rows[["covariate"]], inflation)[1],
            "Hazard ratio of groups": hazards.estimate_hazard_ratio(
                rows, is_high_risk, group_inflation
            ),
            "Hazard ratio per SD": hazards.estimate_hazard_ratio(rows, risks, inflation),
            "Interaction": hazards.run_interaction_test(rows, risks, rows["subgroup"].to_numpy()),
        }


def compute_components(features: np.ndarray) -> np.ndarray:
    """Returns the leading principal components of the standardized (patient, feature) matrix.

    They keep the fit cheap, and the ridge penalty suppresses the other components anyway.
    """
    standardized = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-6)
    left_vectors, singular_values, _ = np.linalg.svd(standardized, full_matrices=False)
    return (left_vectors * singular_values)[:, :_COMPONENT_COUNT]


def summarize_results(null_results: pd.DataFrame, signal_results: pd.DataFrame) -> pd.DataFrame:
    """Returns each statistic's rates.

    With signal, an interval should cover the statistic's median over the simulations. Without it,
    an interval covers the null value exactly if the test does not reject.
    """

    def compute_rate(indicator: pd.Series, results: pd.DataFrame) -> pd.Series:
        return indicator.groupby(results["statistic"], sort=False).mean()

    targets = signal_results.groupby("statistic")["value"].transform("median")
    is_covered = targets.between(signal_results["low"], signal_results["high"]).astype(float)
    rates = {
        "type I error": compute_rate(null_results["p"] < 0.05, null_results),
        "power": compute_rate(signal_results["p"] < 0.05, signal_results),
        "coverage with signal": compute_rate(is_covered.where(targets.notna()), signal_results),
        "median with signal": compute_rate(targets, signal_results),
    }
    return pd.DataFrame(rates)


def _cross_validate(
    patients: pd.DataFrame, features: np.ndarray, folds: Sequence[Fold]
) -> pd.DataFrame:
    """Returns patient_id,fold,role,risk,reference_risk of the test patients.

    The reference model has every second feature. Each fold's cut-off is at 0.
    """
    indices_by_id = {patient_id: index for index, patient_id in enumerate(patients["patient_id"])}
    time_days, event = get_outcomes(patients)
    records = []
    for fold in folds:
        train_ids = sorted({*fold.train, *fold.validation} - set(fold.test))
        train = np.array([indices_by_id[patient_id] for patient_id in train_ids])
        risks = np.column_stack(
            [
                columns
                @ fit_ridge_cox(
                    columns[train], time_days[train], event[train], penalty=_RIDGE_PENALTY
                )
                for columns in (features, features[:, ::2])
            ]
        )
        risks = (risks - np.median(risks[train], axis=0)) / risks[train].std(axis=0)
        records += [(id_, fold.index, "test", *risks[indices_by_id[id_]]) for id_ in fold.test]
    return pd.DataFrame(records, columns=["patient_id", "fold", "role", "risk", "reference_risk"])


def _read_mean_features(settings: Settings) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the patients who have features, and each one's mean over all instances."""
    if settings.paths.features is None or settings.paths.clinical is None:
        raise InputError("The simulation needs --clinical and --features.")
    cohort = read_cohort(settings.paths.clinical, settings.cohort)
    feature_files = open_feature_files(
        find_feature_files(settings.paths.features),
        get_thread_count(settings.runtime.threads),
        convert_feature_file,
    )
    slide_ids = [slide_id for slide_id, file in feature_files.items() if file.instance_count]
    matching = match_slides(slide_ids, cohort, settings.cohort)
    mean_features = []
    for patient_id in matching.patients["patient_id"]:
        slide_features = [
            feature_files[slide_id].read() for slide_id in matching.slides_by_patient[patient_id]
        ]
        mean_features.append(np.concatenate(slide_features).mean(axis=0, dtype=float))
    return matching.patients, np.stack(mean_features)


def main(_: Sequence[str]) -> None:
    try:
        settings = create_settings("run", cli.get_explicit_flags(flags.FLAGS))
        patients, features = _read_mean_features(settings)
        simulator = Simulator(
            patients[["patient_id", "site"]], compute_components(features), settings.split
        )
        null_results = simulator.run_simulations(flags.FLAGS.simulations, has_signal=False)
        signal_count = flags.FLAGS.signal_simulations or flags.FLAGS.simulations
        signal_results = simulator.run_simulations(signal_count, has_signal=True)
    except InputError as error:
        raise app.UsageError(str(error)) from None
    print(summarize_results(null_results, signal_results).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    cli.define_flags(flags.FLAGS)
    flags.DEFINE_integer("simulations", 1000, "Simulations without signal.", lower_bound=2)
    flags.DEFINE_integer("signal_simulations", None, "Default: --simulations.", lower_bound=2)
    app.run(main)
