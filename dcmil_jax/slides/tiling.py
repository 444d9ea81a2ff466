"""Tiles slides into a store, or streams their tiles without one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from dcmil_jax.config import SlideConfig, TileConfig
from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.slides.content_keys import compute_content_key
from dcmil_jax.slides.resolution import MppOverrides
from dcmil_jax.slides.tile_extraction import ExtractionJob, NoTissueError, extract_tiles
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import TISSUE_MASK_VERSION, SlideTiles, Tile, TileSpec

__all__ = [
    "compute_content_key",
    "compute_source_key",
    "create_tile_spec",
    "stream_slides",
    "tile_slides",
]

# Nearly every slide has a few featureless tiles. `reason` reports them from this fraction.
_MIN_REPORTED_FEATURELESS_FRACTION = 0.1


class _SlideRow(NamedTuple):
    """One row of slides.csv."""

    slide_id: str
    status: str
    mpp: float | None
    tiles: int
    reason: str


def create_tile_spec(tile_config: TileConfig, slide_config: SlideConfig) -> TileSpec:
    """Returns `tile_config` with the reference image's histogram, and whether regions apply."""
    histogram = None
    if slide_config.reference_image:
        try:
            with Image.open(slide_config.reference_image) as image:
                histogram = np.reshape(image.convert("RGB").histogram(), (3, 256)).tolist()
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(
                f"--reference_image: {slide_config.reference_image} cannot be read ({error}). "
                "Pass one tile as a PNG or JPEG file."
            ) from error
    spec = TileSpec.from_json({**dataclasses.asdict(tile_config), "histogram": histogram})
    return _update_tile_selection(spec, slide_config)


def _update_tile_selection(spec: TileSpec, slide_config: SlideConfig) -> TileSpec:
    """Returns `spec` with the mask and the regions in effect, which a saved model's may not be."""
    return dataclasses.replace(
        spec, tissue_mask_version=TISSUE_MASK_VERSION, uses_regions=bool(slide_config.regions)
    )


def compute_source_key(slide_id: str, path: Path, slide_config: SlideConfig) -> str:
    """Returns the `source_key` that `tile_slides` would store: content, resolution and regions.

    A slide that cannot be opened has a key too, which changes once it can.
    """
    job = ExtractionJob(slide_id)
    with contextlib.closing(job), contextlib.suppress(SlideError):
        job.open_inputs(path, MppOverrides.from_flag(slide_config.slide_mpp), slide_config.regions)
    return job.source_key


def stream_slides(
    paths: Mapping[str, Path],
    spec: TileSpec,
    slide_config: SlideConfig,
    thread_count: int,
    qc_directory: Path | None = None,
) -> Iterator[SlideTiles]:
    """Yields one `SlideTiles` per path, in order, with the tiles that `tile_slides` would store.

    Iterating a slide's tiles raises `SlideError` if it has no tissue or fails, possibly after
    yielding some tiles. Later slides are unaffected. Read or skip a slide's tiles before
    requesting the next slide. Its thumbnail is written to `qc_directory` when its tiles end.
    """

    def stream_tiles(job: ExtractionJob, tiles: Iterator[Tile]) -> Iterator[Tile]:
        try:
            yield from tiles
        except SlideError as error:
            _write_qc_image(job, qc_directory)
            raise SlideError(_format_reason(error)) from error
        _write_qc_image(job, qc_directory)

    spec = _update_tile_selection(spec, slide_config)
    with contextlib.closing(extract_tiles(paths, spec, slide_config, thread_count)) as jobs:
        for job, tiles in jobs:
            yield _create_slide_tiles(job, stream_tiles(job, tiles))


def tile_slides(
    paths: Mapping[str, Path],
    output_directory: Path,
    spec: TileSpec,
    slide_config: SlideConfig,
    thread_count: int,
    other_slide_ids: Collection[str] = (),
    on_stored: Callable[[store.StoredSlide], None] | None = None,
) -> pd.DataFrame:
    """Writes `tiles/`, `qc/` and `slides.csv`, and returns that table's rows for `paths`.

    An existing store file is reused if the slide, its mpp, its regions and `spec` are unchanged.
    A slide with the status `failed` keeps its previous store file. Existing rows of `slides.csv`
    are retained for `other_slide_ids`, which are not tiled. `on_stored` receives each of this
    process's slides whose status is `ok`, as soon as it is saved or found to be reusable.

    Raises `InputError`, before any change, if whole slides would replace a store of regions.
    """
    spec = _update_tile_selection(spec, slide_config)
    if not spec.uses_regions and store.has_region_tiles(output_directory / "tiles"):
        raise InputError(
            f"{output_directory / 'tiles'} was tiled with --regions, and would be overwritten with "
            "whole slides. Pass --regions again, or change --out."
        )

    def is_cached(job: ExtractionJob) -> bool:
        store_path, qc_path = _get_output_paths(output_directory, job.slide_id)
        return store.is_cached(store_path, spec, job.source_key) and qc_path.exists()

    local_paths = dict(distributed.get_process_shard(list(paths.items())))
    jobs = extract_tiles(local_paths, spec, slide_config, thread_count, is_cached)
    local_rows = []
    with (
        create_progress_bar("Tiling", len(local_paths), "slide") as progress_bar,
        contextlib.closing(jobs),
    ):
        for job, tiles in jobs:
            local_rows.append(row := _save_slide(job, tiles, output_directory, spec))
            if on_stored and row.status == "ok":
                store_path, _ = _get_output_paths(output_directory, job.slide_id)
                on_stored(store.open_stored_slide(store_path))
            progress_bar.update()
    rows_by_id = {row[0]: row for rows in distributed.all_gather_json(local_rows) for row in rows}
    table = pd.DataFrame([rows_by_id[slide_id] for slide_id in paths], columns=_SlideRow._fields)
    table = table.astype({"mpp": float, "tiles": int})
    if distributed.is_primary_process():
        _write_slide_table(output_directory / "slides.csv", table, other_slide_ids)
    return table


def _write_slide_table(path: Path, table: pd.DataFrame, other_slide_ids: Collection[str]) -> None:
    if other_slide_ids and path.exists():
        previous_table = files.read_csv(path, numeric_columns=("mpp", "tiles"))
        other_rows = previous_table[previous_table["slide_id"].isin(list(other_slide_ids))]
        table = pd.concat([table, other_rows])
    files.write_csv(path, table)


def _get_output_paths(output_directory: Path, slide_id: str) -> tuple[Path, Path]:
    """Returns the paths of the store file and of the QC image."""
    return (
        output_directory / "tiles" / f"{slide_id}{store.SUFFIX}",
        _get_qc_path(output_directory / "qc", slide_id),
    )


def _get_qc_path(qc_directory: Path, slide_id: str) -> Path:
    return qc_directory / f"{slide_id}.jpg"


def _write_qc_image(job: ExtractionJob, qc_directory: Path | None) -> None:
    if job.grid and qc_directory:
        with files.write_file_atomically(
            _get_qc_path(qc_directory, job.slide_id)
        ) as temporary_path:
            temporary_path.write_bytes(job.grid.render_qc_jpeg(job.featureless_cells))


def _create_slide_tiles(job: ExtractionJob, tiles: Iterator[Tile]) -> SlideTiles:
    return SlideTiles(
        slide_id=job.slide_id,
        tile_side_level0=job.grid.tile_side_level0 if job.grid else math.nan,
        tiles=tiles,
        mpp=job.slide.mpp if job.slide else None,
    )


def _format_reason(error: SlideError) -> str:
    """Returns the message as valid UTF-8: it may contain a file name."""
    return store.escape_undecodable_bytes(str(error))


def _save_slide(
    job: ExtractionJob, tiles: Iterator[Tile], output_directory: Path, spec: TileSpec
) -> _SlideRow:
    """Writes the slide's store file and QC image, unless it is cached, and returns its row."""
    store_path, qc_path = _get_output_paths(output_directory, job.slide_id)
    mpp = job.slide.mpp if job.slide else None
    if job.error:
        return _SlideRow(job.slide_id, "failed", mpp, 0, _format_reason(job.error))

    def compute_final_metadata() -> dict[str, int]:
        # All tiles are written. Without a QC image the slide is not cached, so an interruption
        # cannot pair the new tiles with the previous image.
        qc_path.unlink(missing_ok=True)
        return {"featureless_tiles": len(job.featureless_cells)}

    if job.slide and job.grid:
        metadata = {
            "mpp": mpp,
            "dimensions": job.slide.dimensions,
            "qupath_origin": job.slide.qupath_origin,
            "tissue_tiles": len(job.grid.cells),
        }
        try:
            store.write_slide(
                store_path,
                _create_slide_tiles(job, tiles),
                spec,
                source_key=job.source_key,
                content_key=job.content_key,
                metadata=metadata,
                compute_final_metadata=compute_final_metadata,
            )
        except SlideError as error:
            has_no_tissue = isinstance(error, NoTissueError)
            if has_no_tissue:
                store_path.unlink(missing_ok=True)
            if not store_path.exists():
                _write_qc_image(job, qc_path.parent)
            status = "no_tissue" if has_no_tissue else "failed"
            return _SlideRow(job.slide_id, status, mpp, 0, _format_reason(error))
        _write_qc_image(job, qc_path.parent)
    stored_slide = store.open_stored_slide(store_path)
    return _SlideRow(
        job.slide_id, "ok", mpp, len(stored_slide), _format_dropped_tiles(stored_slide)
    )


def _format_dropped_tiles(slide: store.StoredSlide) -> str:
    stained_count = slide.metadata["tissue_tiles"]
    featureless_count = slide.metadata["featureless_tiles"]
    sentences = []
    if corrupt_count := stained_count - featureless_count - len(slide):
        sentences.append(f"Corrupt tiles dropped: {corrupt_count}.")
    if featureless_count >= _MIN_REPORTED_FEATURELESS_FRACTION * stained_count:
        sentences.append(
            f"Tiles dropped as blurred, pen or glass: {featureless_count} of {stained_count}."
        )
    return " ".join(sentences)
