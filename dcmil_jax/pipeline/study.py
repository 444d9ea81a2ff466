"""A study's input as each fold's features: read from files, or tiled, trained and encoded."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dcmil_jax.bags.feature_files import Provenance
from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.config import RuntimeConfig, SlideConfig, TileConfig
from dcmil_jax.encoders import curriculum_training
from dcmil_jax.encoders.curriculum_training import CurriculumTrainer, FoldSlides, LabeledSlides
from dcmil_jax.encoders.interface import Encoder
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline import leaks
from dcmil_jax.pipeline.background_encoding import encode_in_background
from dcmil_jax.pipeline.cohort_splits import CohortSplits, CohortSplitter, select_matched_slides
from dcmil_jax.pipeline.feature_extraction import (
    FoldEncoder,
    Source,
    collect_content_keys,
    extract_features,
    get_cache_directory,
)
from dcmil_jax.pipeline.feature_sets import FeatureSet, open_feature_source
from dcmil_jax.pipeline.frozen_encoders import FrozenEncoderRequest, select_encoder_tiles
from dcmil_jax.pipeline.input_guards import InputGuards, find_duplicate_slides
from dcmil_jax.pipeline.source_model import SourceModel
from dcmil_jax.pipeline.study_patients import ContentKeys, hash_content_keys
from dcmil_jax.pipeline.tile_sources import StoreSource, TileRequirement, open_store_source
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import TileSpec

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyInputs:
    """What Curriculum II starts from."""

    splits: CohortSplits
    feature_sets: dict[int, FeatureSet]
    """By fold."""
    guards: InputGuards
    content_keys: ContentKeys
    encoders: dict[int | None, Encoder] = dataclasses.field(default_factory=dict)
    """By fold; a frozen encoder has the key None. Empty for a study of feature files."""
    encoder_history: pd.DataFrame | None = None
    tiles: StoreSource | None = None

    def compute_checksum(self) -> str:
        """Hashes the id and the content of each of the study's slides or feature files."""
        if not self.tiles:
            return hash_content_keys(self.content_keys)
        # `content_keys` also has the features' keys, which depend on the device.
        return files.compute_cache_key(
            {slide_id: self.tiles.get_content_key(slide_id) for slide_id in self.splits.slide_ids}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyPreparer:
    splitter: CohortSplitter
    runtime: RuntimeConfig
    output_directory: Path
    encoding: CurriculumTrainer | FrozenEncoderRequest
    source_model: SourceModel | None = None
    fold_index: int | None = None
    """The only fold to prepare. None is all."""
    lock_shared_work: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Encloses tiling and frozen encoding, whose files the jobs of all folds share."""

    def prepare_features(self, path: Path, required_split_flags: Collection[str]) -> StudyInputs:
        """Features that record their encoders' folds impose those folds on the study."""
        source, splitter = open_feature_source(path), self.splitter
        slide_ids = select_matched_slides(source.slide_ids, splitter.cohort, splitter.cohort_config)
        sets, failures = extract_features(source, slide_ids, [], self._get_directory, self.runtime)
        content_keys = sets[0].get_content_keys(get_thread_count(self.runtime.threads))
        failures |= self._find_source_exclusions(source, sets, failures)
        splits = self._create_splits(source, failures, content_keys, leaks.get_encoder_folds(sets))
        splits, sets_by_fold = leaks.assign_feature_files(
            sets, splits, splitter.cohort, required_split_flags
        )
        return self._create_inputs(source, splits.select_fold(self.fold_index), sets_by_fold)

    def prepare_store(self, path: Path, required_tile_settings: Mapping[str, Any]) -> StudyInputs:
        """The store sets the tile settings, and must have the required ones."""
        requirement = TileRequirement(required_tile_settings)
        thread_count = get_thread_count(self.runtime.threads)
        with self.lock_shared_work():
            tiles = open_store_source(path, requirement, self.output_directory, thread_count)
        encoder = None
        if isinstance(self.encoding, FrozenEncoderRequest):
            encoder = self.encoding.create_for_store(tiles, required_tile_settings, self.runtime)
            self._validate_encoder(encoder)
        return self._encode_tiles(tiles, encoder)

    def prepare_slides(
        self,
        path: Path,
        tile_config: TileConfig,
        slide_config: SlideConfig,
        required_tile_settings: Mapping[str, Any],
    ) -> StudyInputs:
        """Tiles the cohort's slides, after validating that a study of all of them could run.

        A frozen encoder starts on the first slides while the others are tiled.
        """
        from dcmil_jax.slides.discovery import find_slides
        from dcmil_jax.slides.tiling import create_tile_spec, tile_slides

        directory, paths, encoder = self.output_directory, find_slides(path), None
        splits = self.splitter.create_splits(list(paths), {}).select_fold(self.fold_index)
        if isinstance(self.encoding, CurriculumTrainer):
            spec = create_tile_spec(tile_config, slide_config)
            horizon_years = self.splitter.cohort_config.horizon_years
            validate_curriculum(self.encoding, spec, splits, horizon_years)
            is_rerun = distributed.all_gather_json((directory / "tiles").exists())[0]
            if not is_rerun:  # A rerun may have nothing left to train.
                self.encoding.validate_memory(spec)
        else:
            encoder, spec = self.encoding.create_for_slides(
                tile_config, slide_config, required_tile_settings, self.runtime
            )
            self._validate_encoder(encoder)
        # Slides outside the cohort that are already stored must keep the same spec as the rest.
        stored_ids = {file.stem for file in (directory / "tiles").glob(f"*{store.SUFFIX}")}
        stored_ids = set(distributed.all_gather_json(sorted(stored_ids & paths.keys()))[0])
        tiled_ids = [*splits.slide_ids, *sorted(stored_ids - set(splits.slide_ids))]
        with (
            self.lock_shared_work(),
            self._encode_in_background(encoder, splits.slide_ids) as queue_slide,
        ):
            table = tile_slides(
                {slide_id: paths[slide_id] for slide_id in tiled_ids},
                directory,
                spec,
                slide_config,
                get_thread_count(self.runtime.threads),
                paths.keys() - set(tiled_ids),
                on_stored=queue_slide,
            )
        table = table[table["slide_id"].isin(splits.slide_ids)]
        slides = {
            slide_id: store.open_stored_slide(directory / "tiles" / f"{slide_id}{store.SUFFIX}")
            for slide_id in table["slide_id"][table["status"] == "ok"]
        }
        tiles = StoreSource(
            path=directory,
            slide_ids=list(paths),
            slides=slides,
            slide_table=table,
            qc_directory=directory / "qc",
        )
        return self._encode_tiles(tiles, encoder)

    def _validate_encoder(self, encoder: Encoder) -> None:
        if self.source_model:
            self.source_model.validate_encoder(encoder.fingerprint)

    def _encode_in_background(
        self, encoder: Encoder | None, slide_ids: Sequence[str]
    ) -> contextlib.AbstractContextManager[Any]:
        if encoder is None:
            return contextlib.nullcontext()
        fold_encoder = FoldEncoder.from_frozen(encoder)
        directory = self._get_directory(fold_encoder)
        return encode_in_background(fold_encoder, set(slide_ids), directory, self.runtime)

    def _get_directory(self, encoder: FoldEncoder) -> Path:
        return get_cache_directory(self.output_directory / "work", encoder)

    def _find_source_exclusions(
        self, source: Source, sets: Sequence[FeatureSet], failures: Mapping[str, str]
    ) -> dict[str, str]:
        """Returns the slides that `--start_from` was trained on, or that it cannot take."""
        if not (model := self.source_model):
            return {}
        reasons = model.find_mismatched_slides(sets, self.runtime)
        slide_ids = [slide_id for slide_id in sets[0].files if slide_id not in failures]
        matching = match_slides(slide_ids, self.splitter.cohort, self.splitter.cohort_config)
        content_keys = collect_content_keys(source, sets, slide_ids, self.runtime)
        return reasons | model.find_seen_slides(matching.slides_by_patient, content_keys)

    def _create_splits(
        self,
        source: Source,
        failures: Mapping[str, str],
        content_keys: Mapping[str, str | None],
        required_folds: Sequence[Fold] | None = None,
    ) -> CohortSplits:
        """Splits the patients, without the slides that failed or that repeat another slide."""
        splits = self.splitter.create_splits(source.slide_ids, failures, required_folds)
        if duplicates := find_duplicate_slides(splits.slides_by_patient, content_keys):
            failures = {**failures, **duplicates}
            splits = self.splitter.create_splits(source.slide_ids, failures, required_folds)
        _log_splits(splits)
        return splits

    def _create_inputs(
        self, source: Source, splits: CohortSplits, feature_sets: dict[int, FeatureSet]
    ) -> StudyInputs:
        first_set = next(iter(feature_sets.values()))
        patients = [
            [first_set.files[slide_id] for slide_id in slide_ids]
            for slide_ids in splits.slides_by_patient.values()
        ]
        thread_count, sets = get_thread_count(self.runtime.threads), feature_sets.values()
        return StudyInputs(
            splits=splits,
            feature_sets={fold.index: feature_sets[fold.index] for fold in splits.folds},
            guards=InputGuards.from_patients(
                patients, not first_set.provenance.encoder_fingerprint, thread_count
            ),
            content_keys=collect_content_keys(source, sets, splits.slide_ids, self.runtime),
            tiles=source if isinstance(source, StoreSource) else None,
        )

    def _encode_tiles(self, tiles: StoreSource, frozen_encoder: Encoder | None) -> StudyInputs:
        content_keys = {slide_id: tiles.get_content_key(slide_id) for slide_id in tiles.slides}
        splits = self._create_splits(tiles, tiles.get_failures(), content_keys)
        splits = splits.select_fold(self.fold_index)
        if isinstance(self.encoding, CurriculumTrainer):
            return self._train_and_encode(self.encoding, tiles, splits)
        assert frozen_encoder
        tiles = select_encoder_tiles(tiles, frozen_encoder)
        encoders = [FoldEncoder.from_frozen(frozen_encoder)]
        with self.lock_shared_work():
            feature_sets = self._extract_fold_features(tiles, splits, encoders)
        sets = [feature_sets[splits.folds[0].index]]
        if exclusions := self._find_source_exclusions(tiles, sets, {}):
            splits = self._create_splits(tiles, tiles.get_failures() | exclusions, content_keys)
            splits = splits.select_fold(self.fold_index)
        inputs = self._create_inputs(tiles, splits, feature_sets)
        return dataclasses.replace(inputs, encoders={None: frozen_encoder})

    def _extract_fold_features(
        self, tiles: StoreSource, splits: CohortSplits, encoders: Sequence[FoldEncoder]
    ) -> dict[int, FeatureSet]:
        directory = self._get_directory
        sets, _ = extract_features(tiles, splits.slide_ids, encoders, directory, self.runtime)
        return leaks.assign_sets_to_folds(sets, splits)

    def _train_and_encode(
        self, trainer: CurriculumTrainer, tiles: StoreSource, splits: CohortSplits
    ) -> StudyInputs:
        validate_curriculum(trainer, tiles.spec, splits, self.splitter.cohort_config.horizon_years)
        fold_slides = get_fold_slides(tiles, splits)
        results = trainer.train_encoders(fold_slides, self.output_directory / "work")
        fold_encoders = []
        for fold in splits.folds:
            encoder = results[fold.index].encoder
            fold_encoders.append(
                FoldEncoder(encoder, Provenance(encoder.fingerprint, "known", fold))
            )
        feature_sets = self._extract_fold_features(tiles, splits, fold_encoders)
        encoders: dict[int | None, Encoder] = {}
        for fold_index, (encoder, _) in results.items():
            if trainer.training.refit_classifier:
                slides, labels = fold_slides[fold_index].train
                bags = (feature_sets[fold_index].files[slide.slide_id].read() for slide in slides)
                encoder = curriculum_training.refit_classifier(encoder, bags, labels)
            encoders[fold_index] = encoder
        return dataclasses.replace(
            self._create_inputs(tiles, splits, feature_sets),
            encoders=encoders,
            encoder_history=pd.concat([result.history for result in results.values()]),
        )


def validate_curriculum(
    trainer: CurriculumTrainer, spec: TileSpec, splits: CohortSplits, horizon_years: float
) -> None:
    trainer.validate_tile_spec(spec)
    for fold in splits.folds:
        for role in ("train", "validation") if fold.validation else ("train",):
            labels = splits.get_risk_labels(getattr(fold, role))
            if not (0 in labels and 1 in labels):
                raise InputError(
                    f"Curriculum I needs both risk labels, and the {role} patients of fold "
                    f"{fold.index} have {np.sum(labels == 1)} events within {horizon_years:g} "
                    f"years and {np.sum(labels == 0)} followed beyond that. Change "
                    "--horizon_years, or add patients."
                )


def get_fold_slides(tiles: StoreSource, splits: CohortSplits) -> dict[int, FoldSlides]:
    """Returns the slides on which Curriculum I trains and validates each fold."""
    get_slides = functools.partial(_get_labeled_slides, tiles, splits)
    return {
        fold.index: FoldSlides(get_slides(fold.train), get_slides(fold.validation))
        for fold in splits.folds
    }


def _get_labeled_slides(
    tiles: StoreSource, splits: CohortSplits, patient_ids: Sequence[str]
) -> LabeledSlides:
    """Returns the slides of those patients whose risk label is known."""
    pairs = [
        (tiles.slides[slide_id], label)
        for patient_id, label in zip(patient_ids, splits.get_risk_labels(patient_ids), strict=True)
        if label >= 0
        for slide_id in splits.slides_by_patient[patient_id]
    ]
    return LabeledSlides([slide for slide, _ in pairs], np.array([label for _, label in pairs]))


def _log_splits(splits: CohortSplits) -> None:
    logger.info(
        "The study has %d patients with %d events and %d slides, in %d folds. Exclusions: %d.",
        len(splits.patients),
        splits.patients["event"].sum(),
        len(splits.slide_ids),
        len(splits.folds),
        len(splits.excluded),
    )
    if splits.filtered_slide_count:
        logger.info("%d more slides are outside --where.", splits.filtered_slide_count)
