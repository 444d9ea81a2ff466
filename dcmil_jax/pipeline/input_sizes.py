"""The size of a study's input, from tables and file headers. Nothing is written."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dcmil_jax.bags.feature_files import merge_origins
from dcmil_jax.config import SlideConfig, TileConfig
from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.pipeline import leaks
from dcmil_jax.pipeline.cohort_splits import CohortSplits, CohortSplitter, select_matched_slides
from dcmil_jax.pipeline.feature_sets import open_feature_source
from dcmil_jax.pipeline.tile_sources import StoreSource, TileRequirement, open_store_source
from dcmil_jax.runtime.threads import map_in_threads
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.upstream_formats import tile_directories

_SAMPLE_SLIDE_COUNT = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSizes:
    splits: CohortSplits
    row_counts: dict[str, float]
    """By slide id: the tiles, or the rows of the feature file."""
    spec: TileSpec | None = None
    """None for feature files."""
    store: StoreSource | None = None
    """Set if every slide is already in a tile store."""
    untiled_count: float = 0
    """The tiles that remain to be extracted or converted."""
    decoding_cost: float = 0
    """The source pixels of one tile, times `Pyramid.get_decoding_cost`."""
    feature_dim: int = 0
    feature_itemsize: int = 0
    feature_set_count: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSurvey:
    splitter: CohortSplitter
    output_directory: Path
    thread_count: int
    is_exhaustive: bool
    """Whether to open every file's header, and so find every error, or only those of a sample."""

    def measure_features(self, path: Path, required_split_flags: frozenset[str]) -> InputSizes:
        source, splitter = open_feature_source(path), self.splitter
        slide_ids = select_matched_slides(source.slide_ids, splitter.cohort, splitter.cohort_config)
        opened_ids = slide_ids if self.is_exhaustive else _sample_evenly(slide_ids)
        sets = source.open_sets(opened_ids, self.thread_count)
        files = sets[0].files
        merge_origins(files.values())
        failures = {id_: "empty feature file" for id_ in files if not files[id_].instance_count}
        splits = splitter.create_splits(source.slide_ids, failures, leaks.get_encoder_folds(sets))
        splits, _ = leaks.assign_feature_files(sets, splits, splitter.cohort, required_split_flags)
        paths = next(iter(source.paths_by_fold.values()))
        return InputSizes(
            splits=splits,
            row_counts=_extrapolate_counts(
                {slide_id: file.instance_count for slide_id, file in files.items()},
                {slide_id: paths.get(slide_id, path).stat().st_size for slide_id in slide_ids},
            ),
            feature_dim=sets[0].feature_dim,
            feature_itemsize=next(iter(files.values())).dtype.itemsize,
            feature_set_count=len(sets),
        )

    def measure_store(self, path: Path, required_tile_settings: Mapping[str, Any]) -> InputSizes:
        requirement = TileRequirement(required_tile_settings)
        if tile_directories.is_upstream_tile_directory(path):
            counts = tile_directories.count_tiles(path)
            splits = self.splitter.create_splits(list(counts), {})
            return InputSizes(
                splits=splits,
                row_counts={slide_id: counts[slide_id] for slide_id in splits.slide_ids},
                spec=requirement.resolve_spec(tile_directories.UPSTREAM_TILE_SPEC, path),
                untiled_count=sum(counts.values()),
            )
        tiles = open_store_source(path, requirement, self.output_directory, self.thread_count)
        splits = self.splitter.create_splits(tiles.slide_ids, tiles.get_failures())
        return InputSizes(
            splits=splits,
            row_counts={slide_id: len(tiles.slides[slide_id]) for slide_id in splits.slide_ids},
            spec=tiles.spec,
            store=tiles,
        )

    def measure_slides(
        self, path: Path, tile_config: TileConfig, slide_config: SlideConfig
    ) -> InputSizes:
        """Counts the tiles in the output's store, and in the thumbnails of a sample of the rest."""
        from dcmil_jax.slides import survey
        from dcmil_jax.slides.discovery import find_slides
        from dcmil_jax.slides.slide_files import list_slide_files
        from dcmil_jax.slides.tiling import create_tile_spec

        spec, paths = create_tile_spec(tile_config, slide_config), find_slides(path)
        slide_ids = self.splitter.create_splits(list(paths), {}).slide_ids
        stored_slides = self._open_stored_slides(slide_ids, spec)
        untiled_ids = [slide_id for slide_id in slide_ids if slide_id not in stored_slides]
        sampled_ids = set(_sample_evenly(untiled_ids))

        def survey_slide(slide_id: str) -> survey.SlideSurvey | SlideError | None:
            try:
                return survey.survey_slide(
                    slide_id, paths[slide_id], spec, slide_config, slide_id in sampled_ids
                )
            except SlideError as error:
                return error

        opened_ids = untiled_ids if self.is_exhaustive else sorted(sampled_ids)
        results = map_in_threads(survey_slide, opened_ids, self.thread_count)
        counts = {slide_id: len(slide) for slide_id, slide in stored_slides.items()}
        failures, decoding_costs = {}, []
        for slide_id, result in zip(opened_ids, results, strict=True):
            if isinstance(result, SlideError):
                failures[slide_id] = str(result)
            elif result:
                counts[slide_id] = result.tile_count
                decoding_costs.append(result.decoding_cost)
        splits = self.splitter.create_splits(list(paths), failures)
        row_counts = _extrapolate_counts(
            counts,
            {
                slide_id: sum(file.stat().st_size for file in list_slide_files(paths[slide_id]))
                for slide_id in splits.slide_ids
            },
        )
        untiled_count = sum(row_counts.get(slide_id, 0) for slide_id in untiled_ids)
        tiles = StoreSource(path=self.output_directory, slide_ids=slide_ids, slides=stored_slides)
        return InputSizes(
            splits=splits,
            row_counts=row_counts,
            spec=spec,
            store=tiles if stored_slides.keys() >= set(splits.slide_ids) else None,
            untiled_count=untiled_count,
            decoding_cost=float(np.mean(decoding_costs or [0])),
        )

    def _open_stored_slides(
        self, slide_ids: Sequence[str], spec: TileSpec
    ) -> dict[str, store.StoredSlide]:
        """Assumes that the slides are unchanged. Tiling verifies that by hashing them."""
        slides = {}
        for slide_id in slide_ids:
            with contextlib.suppress(InputError, OSError):
                path = self.output_directory / "tiles" / f"{slide_id}{store.SUFFIX}"
                if (slide := store.open_stored_slide(path)).spec == spec:
                    slides[slide_id] = slide
        return slides


def _sample_evenly(slide_ids: Sequence[str]) -> Sequence[str]:
    return slide_ids[:: math.ceil(len(slide_ids) / _SAMPLE_SLIDE_COUNT) or 1]


def _extrapolate_counts(
    known_counts: Mapping[str, int], file_sizes: Mapping[str, int]
) -> dict[str, float]:
    """Returns a count for each of `file_sizes`. An unknown count is proportional to the size."""
    known_ids = known_counts.keys() & file_sizes.keys()
    known_bytes = sum(file_sizes[slide_id] for slide_id in known_ids)
    count_per_byte = sum(known_counts[slide_id] for slide_id in known_ids) / max(known_bytes, 1)
    return {id_: known_counts.get(id_, size * count_per_byte) for id_, size in file_sizes.items()}
