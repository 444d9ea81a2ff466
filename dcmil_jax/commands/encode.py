"""`dcmil encode`: the features of slides or tiles, by a model or a frozen encoder."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from dcmil_jax import registry
from dcmil_jax.clinical.cohort import create_exclusions
from dcmil_jax.commands import command_inputs
from dcmil_jax.commands.output_directory import reserve_secondary_path
from dcmil_jax.commands.session import open_session, write_config
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline import tile_sources
from dcmil_jax.pipeline.feature_extraction import (
    FoldEncoder,
    Source,
    extract_features,
    raise_if_all_failed,
)
from dcmil_jax.pipeline.frozen_encoders import FrozenEncoderRequest, select_encoder_tiles
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.threads import get_thread_count


@dataclasses.dataclass(frozen=True)
class EncodeResult:
    directory: Path
    files: dict[int | None, dict[str, Path]]
    """For each fold and slide, the feature file. A frozen encoder has the one fold None."""
    excluded: pd.DataFrame
    stale_paths: list[Path]
    """Files in `directory` that earlier commands wrote, for slides that are not in this input."""

    def __str__(self) -> str:
        slide_count = len(next(iter(self.files.values())))
        folds = "for any fold" if None in self.files else f"under {len(self.files)} folds"
        lines = [f"Features of {slide_count} slides {folds}: {self.directory}"]
        lines += [f"  Excluded {row.slide_id}: {row.reason}" for row in self.excluded.itertuples()]
        if self.stale_paths:
            lines.append(
                f"{len(self.stale_paths)} more files there are from earlier commands (first: "
                f"{self.stale_paths[0]}). Delete them if those slides are not part of the study."
            )
        return "\n".join(lines)


@define_command
def encode(settings: Settings) -> EncodeResult:
    """Writes `out/features/fold_K/<slide>.h5` for `slides` or `tiles`, with `model_dir`.

    A frozen encoder, a model's or `tile_features` without one, writes `out/features/<slide>.h5`.
    """
    has_encoder = settings.components.tile_features not in (None, registry.CURRICULUM_ENCODER)
    if not (settings.paths.model_dir or has_encoder):
        raise InputError("`encode` needs --model_dir, or a frozen encoder as --tile_features.")
    directory = settings.paths.out / "features"
    with open_session(settings, (directory.name, *command_inputs.get_conversion_outputs(settings))):
        source, encoders = _open_source(settings)
        if None in encoders and any(directory.glob("fold_*")):
            raise InputError(f"{directory} holds another model's folds. Change --out.")

        def get_directory(encoder: FoldEncoder) -> Path:
            fold = next(fold for fold in encoders if encoders[fold] is encoder)
            return directory if fold is None else directory / f"fold_{fold}"

        feature_sets, failures = extract_features(
            source, source.slide_ids, list(encoders.values()), get_directory, settings.runtime
        )
        raise_if_all_failed(source.slide_ids, failures)
        excluded = create_exclusions(("", *failure) for failure in sorted(failures.items()))
        if distributed.is_primary_process():
            excluded_path = reserve_secondary_path("encode", settings.paths.out, "excluded.csv")
            files.write_csv(excluded_path, excluded)
            spec = next(iter(encoders.values())).encoder.tile_spec
            tile_flags = {name: getattr(spec, name) for name in vars(settings.tile)}
            write_config(settings, settings.get_flags() | tile_flags)
    paths_by_fold = {
        fold: {slide_id: file.path for slide_id, file in feature_set.files.items()}
        for fold, feature_set in zip(encoders, feature_sets, strict=True)
    }
    current_paths = {path for paths in paths_by_fold.values() for path in paths.values()}
    stale_paths = sorted(set(directory.rglob("*.h5")) - current_paths)
    return EncodeResult(directory, paths_by_fold, excluded, stale_paths)


def _open_source(settings: Settings) -> tuple[Source, Mapping[int | None, FoldEncoder]]:
    paths, runtime, explicit_flags = settings.paths, settings.runtime, settings.explicit_flags
    if paths.model_dir:
        return command_inputs.open_source(command_inputs.load_model(settings), settings)
    request = FrozenEncoderRequest(settings.components.tile_features)
    thread_count = get_thread_count(runtime.threads)
    source: Source
    if paths.tiles:
        requirement = tile_sources.TileRequirement(settings.get_required_tile_settings())
        tiles = tile_sources.open_store_source(paths.tiles, requirement, paths.out, thread_count)
        encoder = request.create_for_store(tiles, explicit_flags, runtime)
        source = select_encoder_tiles(tiles, encoder)
    else:
        assert paths.slides
        encoder, _ = request.create_for_slides(
            settings.tile, settings.slide, explicit_flags, runtime
        )
        source = tile_sources.open_slide_source(
            paths.slides, encoder.tile_spec, settings.slide, thread_count
        )
    return source, {None: FoldEncoder.from_frozen(encoder)}
