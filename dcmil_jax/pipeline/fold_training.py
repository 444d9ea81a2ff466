"""Trains each fold's survival ensemble, with the setting that its validation patients choose."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dcmil_jax import registry
from dcmil_jax.bags.dataset import create_fold_bags
from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.config import RuntimeConfig, SurvivalTrainingConfig
from dcmil_jax.errors import InputError
from dcmil_jax.models import Outcomes
from dcmil_jax.pipeline.components import get_architecture
from dcmil_jax.pipeline.fold_results import FoldResult, load_fold_result, save_fold_result
from dcmil_jax.pipeline.source_model import SourceModel
from dcmil_jax.pipeline.study import StudyInputs
from dcmil_jax.runtime import files
from dcmil_jax.runtime.memory import translate_oom_error
from dcmil_jax.runtime.source_hash import hash_component_source, hash_source
from dcmil_jax.runtime.tensorboard_log import log_epochs
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.survival.ensemble import average_held_out_risks
from dcmil_jax.survival.interface import FitResult, LabeledBags, SurvivalModel, TrainingRun
from dcmil_jax.survival.rotations import rotate_splits
from dcmil_jax.survival.steps import compute_held_out_c

logger = logging.getLogger(__name__)

_SOURCE_PATHS = ("losses.py", "models", "survival", "bags", "pipeline/fold_training.py")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate:
    """One setting of Curriculum II. A study has one, or one for each point of `--sweep`."""

    model: SurvivalModel
    hyperparameters: SurvivalTrainingConfig
    seed: int
    swept_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source: SourceModel | None = None
    """The model of `--start_from`."""

    @property
    def model_name(self) -> str:
        return registry.get_component_name(self.model, registry.SURVIVAL_MODELS)

    @property
    def runs_per_rotation(self) -> int:
        """A source adds its runs to those from random weights, which learn a new cancer faster."""
        return self.hyperparameters.ensemble_size * (2 if self.source else 1)

    @functools.cached_property
    def model_key(self) -> str:
        """Candidates with equal keys are trained in one call of `fit_runs`."""
        architecture, source_hash = get_architecture(self.model), hash_component_source(self.model)
        return files.compute_cache_key(self.model_name, architecture, source_hash)


class _Group(NamedTuple):
    model: SurvivalModel
    model_key: str
    runs: list[TrainingRun]


def validate_sweep_protocol(protocol: str) -> None:
    if protocol != "nested":
        raise InputError(
            f"--sweep chooses on validation patients, and --protocol={protocol} has none besides "
            "the test patients. Use --protocol=nested, or drop --sweep."
        )


class FoldTrainer:
    """One set of folds and bags, read once for any number of candidates."""

    def __init__(self, inputs: StudyInputs, runtime: RuntimeConfig, cache_directory: Path) -> None:
        self._splits, self._cache_directory = inputs.splits, cache_directory
        features = {fold: feature_set.files for fold, feature_set in inputs.feature_sets.items()}
        slides_by_patient = self._splits.slides_by_patient
        self.bags, self.bag_indices = create_fold_bags(features, slides_by_patient, runtime)
        self._feature_keys = {}
        for fold, feature_set in inputs.feature_sets.items():
            content_keys = feature_set.get_content_keys(get_thread_count(runtime.threads))
            self._feature_keys[fold] = files.compute_cache_key(
                [content_keys[slide_id] for slide_id in self._splits.slide_ids], slides_by_patient
            )

    @translate_oom_error("--batch_size, --max_bag_size, --rotations or --cache_gb")
    def train_folds(self, studies: Sequence[Sequence[Candidate]]) -> list[dict[int, FoldResult]]:
        """Returns each study's results by fold. Those that `save_folds` wrote are loaded.

        Every candidate is trained on the fold's own validation split, and only the one with the
        highest C-index there on the further rotations.
        """
        if any(candidates[0].swept_values for candidates in studies):
            validate_sweep_protocol(self._splits.config.protocol)
        results: list[dict[int, FoldResult]] = [{} for _ in studies]
        pending: list[tuple[int, Fold]] = []
        for study_index, candidates in enumerate(studies):
            for fold in self._splits.folds:
                if result := load_fold_result(self._get_result_directory(fold, candidates)):
                    results[study_index][fold.index] = result
                else:
                    pending.append((study_index, fold))
        if reused_count := sum(map(len, results)):
            total_count = reused_count + len(pending)
            logger.info("Reused %d of %d folds from --fold jobs.", reused_count, total_count)
        c_indices = self._validate_candidates([(fold, studies[index]) for index, fold in pending])
        groups = [
            self._create_group(
                fold, studies[index][int(scores.argmax())], index, is_logged=not index
            )
            for (index, fold), scores in zip(pending, c_indices, strict=True)
        ]
        fitted = self._fit_groups(groups)
        for (index, fold), scores, fit_results in zip(pending, c_indices, fitted, strict=True):
            results[index][fold.index] = FoldResult(scores, fit_results)
        return results

    def save_folds(
        self, candidates: Sequence[Candidate], results: Mapping[int, FoldResult]
    ) -> None:
        """Stores `results` for a later study of all folds."""
        for fold in self._splits.folds:
            save_fold_result(self._get_result_directory(fold, candidates), results[fold.index])

    def create_splits(
        self, fold: Fold, rotation_count: int
    ) -> list[tuple[LabeledBags, LabeledBags]]:
        """Returns the (train, validation) patients of each rotation."""
        return rotate_splits(
            self._get_labeled_bags(fold, fold.train),
            self._get_labeled_bags(fold, fold.validation or fold.train),
            # Rotations train on `fold.validation`, which other protocols test or lack.
            rotation_count if fold.protocol == "nested" else 1,
        )

    def _get_result_directory(self, fold: Fold, candidates: Sequence[Candidate]) -> Path:
        """The key depends on no other fold, so a job and the whole study agree on it."""
        key = files.compute_cache_key(
            hash_source(*_SOURCE_PATHS),
            (self._feature_keys[fold.index], fold),
            self._get_labeled_bags(fold, fold.train + fold.validation).outcomes,
            [(c.model_key, c.hyperparameters, c.seed, c.swept_values) for c in candidates],
            [item.source and item.source.checksum for item in candidates],
        )
        return self._cache_directory / f"fold{fold.index}-{key}" / "result"

    def _get_labeled_bags(self, fold: Fold, patient_ids: Sequence[str]) -> LabeledBags:
        patient_indices = self._splits.get_patient_indices(patient_ids)
        patients = self._splits.patients.iloc[patient_indices]
        strata = get_strata(self._splits.patients).astype(np.int32)
        outcomes = Outcomes(
            patients["time_days"].to_numpy(np.float32),
            patients["event"].to_numpy(bool),
            self._splits.get_risk_labels(patient_ids),
            strata[patient_indices] if "stratum" in patients else None,
        )
        return LabeledBags(self.bag_indices[fold.index][patient_indices], outcomes)

    def _validate_candidates(
        self, choices: Sequence[tuple[Fold, Sequence[Candidate]]]
    ) -> list[np.ndarray]:
        """Returns each candidate's validation C-index, or NaN without a sweep."""
        positions: list[tuple[int, int]] = []
        groups: list[_Group] = []
        for choice_index, (fold, candidates) in enumerate(choices):
            for index, candidate in enumerate(candidates if candidates[0].swept_values else ()):
                hyperparameters = dataclasses.replace(candidate.hyperparameters, rotations=1)
                candidate = dataclasses.replace(candidate, hyperparameters=hyperparameters)
                positions.append((choice_index, index))
                groups.append(self._create_group(fold, candidate, 1 + len(groups)))
        c_indices = [np.full(len(candidates), np.nan) for _, candidates in choices]
        for (choice_index, index), group, results in zip(
            positions, groups, self._fit_groups(groups), strict=True
        ):
            risks, outcomes = average_held_out_risks(results), group.runs[0].validation.outcomes
            c_indices[choice_index][index] = compute_held_out_c(risks, outcomes)
        return c_indices

    def _create_group(
        self, fold: Fold, candidate: Candidate, setting_index: int, is_logged: bool = False
    ) -> _Group:
        """Has one run for each rotation and seed, those of rotation 0 first."""
        hyperparameters, source = candidate.hyperparameters, candidate.source
        group_key = f"fold {fold.index}" + (f", setting {setting_index}" if setting_index else "")
        group_key += "".join(f", {name}={value}" for name, value in candidate.swept_values.items())
        runs: list[TrainingRun] = []
        splits = self.create_splits(fold, hyperparameters.rotations)
        for rotation_index, (train, validation) in enumerate(splits):
            entropy = [candidate.seed, fold.index, 1, rotation_index]
            seeds = np.random.SeedSequence(entropy).generate_state(candidate.runs_per_rotation)
            for seed_index, seed in enumerate(seeds):
                initial_state = None
                if source and (offset := seed_index - hyperparameters.ensemble_size) >= 0:
                    state_index = rotation_index * hyperparameters.ensemble_size + offset
                    initial_state = source.get_state(fold.index, state_index)
                log_run = functools.partial(log_epochs, "survival", fold.index, len(runs))
                runs.append(
                    TrainingRun(
                        train=train,
                        validation=validation,
                        seed=int(seed),
                        hyperparameters=hyperparameters,
                        group_key=group_key,
                        is_selecting=bool(fold.validation),
                        initial_state=initial_state,
                        on_epoch=log_run if is_logged else None,
                    )
                )
        return _Group(candidate.model, candidate.model_key, runs)

    def _fit_groups(self, groups: Sequence[_Group]) -> list[list[FitResult]]:
        """Calls `fit_runs` once for each architecture."""
        indices_by_model = collections.defaultdict(list)
        for index, group in enumerate(groups):
            indices_by_model[group.model_key].append(index)
        results_by_index = {}
        for model_key, indices in indices_by_model.items():
            model = groups[indices[0]].model
            runs = [run for index in indices for run in groups[index].runs]
            key = files.compute_cache_key(self._feature_keys, model_key)
            results = model.fit_runs(self.bags, runs, self._cache_directory / f"survival-{key}")
            if [len(result.held_out_risks) for result in results] != [
                len(run.validation.bag_indices) for run in runs
            ]:
                raise InputError(
                    f"--model: `fit_runs` of {type(model).__name__} must return one result for "
                    f"each of {len(runs)} runs, with one held-out risk for each validation patient."
                )
            remaining = iter(results)
            for index in indices:
                results_by_index[index] = [next(remaining) for _ in groups[index].runs]
        return [results_by_index[index] for index in range(len(groups))]
