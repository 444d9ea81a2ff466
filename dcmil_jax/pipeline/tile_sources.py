"""`--slides` and `--tiles` as sources of tile streams, validated against what an encoder needs."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dcmil_jax.config import SlideConfig, TileConfig
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import TISSUE_MASK_VERSION, UNKNOWN_HISTOGRAM, SlideTiles, TileSpec
from dcmil_jax.tiles.store import StoredSlide
from dcmil_jax.upstream_formats import tile_directories

CONVERTED_TILES_DIRECTORY = "converted_tiles"
_HASHED_TILE_COUNT = 16


@dataclasses.dataclass(frozen=True)
class TileRequirement:
    """The fields of `TileSpec` that a store must have. It may have more magnifications."""

    fields: Mapping[str, Any]
    origin: str = "this command requests"
    """Completes the error message."""

    @classmethod
    def from_encoder_spec(cls, spec: TileSpec, optional_fields: Sequence[str] = ()) -> Self:
        """Requires all that shaped the encoder's tiles, except the version of the tissue mask.

        A store of regions is also valid for an encoder of whole slides.
        """
        names = {field.name for field in dataclasses.fields(spec)}
        names -= {"tissue_mask_version", *optional_fields}
        names -= set() if spec.uses_regions else {"uses_regions"}
        return cls({name: getattr(spec, name) for name in sorted(names)}, "the model needs")

    def resolve_spec(self, store_spec: TileSpec, path: Path) -> TileSpec:
        """Returns the spec of the tiles to read from the store at `path`."""
        spec = dataclasses.replace(store_spec, **self.fields).resolve_histogram(
            store_spec.histogram
        )
        count = min(store_spec.magnifications, spec.magnifications)
        for name in self.fields:
            actual = count if name == "magnifications" else getattr(store_spec, name)
            # Only `uses_regions` of a format 1 store is None for "not recorded".
            if actual == (expected := getattr(spec, name)) or (name, actual) == (
                "uses_regions",
                None,
            ):
                continue
            if name == "uses_regions":
                raise InputError(
                    f"--tiles: {path} holds whole slides, and the model was trained on --regions. "
                    "Tile the slides with --regions=DIRECTORY."
                )
            if expected == UNKNOWN_HISTOGRAM:
                raise InputError(
                    "--tiles: the encoder needs tiles that are matched to the authors' reference "
                    f"image, and those of {path} are not. Tile the slides with "
                    "--reference_image=FILE."
                )
            difference = f"--{name}={actual}, and {self.origin} {expected}"
            if actual == UNKNOWN_HISTOGRAM:
                difference = "the authors' histogram matching, which the model was not trained on"
            elif name == "normalise_stain":
                difference = f"another stain normalization than {self.origin}"
            elif name == "histogram":
                difference = f"another --reference_image than {self.origin}"
            raise InputError(f"--tiles: {path} was tiled with {difference}. Use --slides instead.")
        return spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoreSource:
    """The slides of a tile store."""

    path: Path
    slide_ids: list[str]
    """Every slide, including those that have no tiles."""
    slides: dict[str, StoredSlide]
    slide_table: pd.DataFrame | None = None
    """The content of slides.csv."""
    qc_directory: Path | None = None

    @property
    def spec(self) -> TileSpec:
        return next(iter(self.slides.values())).spec

    def get_failures(self) -> dict[str, str]:
        """Returns the reason for each slide that has no tiles."""
        failed_ids = [slide_id for slide_id in self.slide_ids if slide_id not in self.slides]
        if self.slide_table is None:
            return dict.fromkeys(failed_ids, "no tiles")
        rows = self.slide_table[self.slide_table["slide_id"].isin(failed_ids)]
        return {row.slide_id: row.reason or "not in the tile store" for row in rows.itertuples()}

    def get_source_key(self, slide_id: str) -> str:
        return self.slides[slide_id].fingerprint

    def get_content_key(self, slide_id: str) -> str | None:
        """Returns a hash of the slide file or, if the store records none, of some of its tiles."""
        if (slide := self.slides.get(slide_id)) is None or slide.content_key:
            return slide.content_key if slide else None
        tile_indices = np.linspace(0, len(slide) - 1, _HASHED_TILE_COUNT, dtype=int)
        return hashlib.sha256(b"".join(slide.read_jpegs(-1, tile_indices))).hexdigest()[:32]

    def stream_slides(self, slide_ids: Sequence[str]) -> Iterator[SlideTiles]:
        return (self.slides[slide_id].stream_tiles() for slide_id in slide_ids)

    def select_tiles(self, requirement: TileRequirement) -> Self:
        """Returns the finest magnifications that meet `requirement`, or raises an `InputError`."""
        count = requirement.resolve_spec(self.spec, self.path).magnifications
        slides = {
            slide_id: slide.select_finest_magnifications(count)
            for slide_id, slide in self.slides.items()
        }
        return dataclasses.replace(self, slides=slides)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlideSource:
    """Slide files, whose tiles stream to the encoder without a store."""

    paths: Mapping[str, Path]
    spec: TileSpec
    config: SlideConfig
    thread_count: int
    qc_directory: Path | None
    """Receives a thumbnail of each slide that is read."""

    @property
    def slide_ids(self) -> list[str]:
        return list(self.paths)

    def get_failures(self) -> dict[str, str]:
        """Returns nothing: a slide file fails only when it is read."""
        return {}

    def get_source_key(self, slide_id: str) -> str:
        from dcmil_jax.slides.tiling import compute_source_key

        source_key = compute_source_key(slide_id, self.paths[slide_id], self.config)
        return files.compute_cache_key(self.spec, source_key)

    def get_content_key(self, slide_id: str) -> str | None:
        from dcmil_jax.slides.tiling import compute_content_key

        return compute_content_key(self.paths[slide_id])

    def stream_slides(self, slide_ids: Sequence[str]) -> Iterator[SlideTiles]:
        from dcmil_jax.slides.tiling import stream_slides

        paths = {slide_id: self.paths[slide_id] for slide_id in slide_ids}
        return stream_slides(paths, self.spec, self.config, self.thread_count, self.qc_directory)


TileSource = StoreSource | SlideSource


def open_slide_source(
    path: Path,
    encoder_spec: TileSpec,
    config: SlideConfig,
    thread_count: int,
    qc_directory: Path | None = None,
) -> SlideSource:
    """Finds the slides in `path`, to be tiled as a trained encoder requires."""
    from dcmil_jax.slides.discovery import find_slides
    from dcmil_jax.slides.tiling import create_tile_spec

    histogram = create_tile_spec(TileConfig(), config).histogram
    spec = encoder_spec.resolve_histogram(histogram)
    if spec.histogram == UNKNOWN_HISTOGRAM:
        raise InputError(
            "The encoder was trained on tiles of the authors' code, whose histograms were matched "
            "to one image. Pass that image with --reference_image=FILE."
        )
    if histogram not in (None, spec.histogram):
        raise InputError("The model was not trained with this --reference_image. Drop the flag.")
    if spec.uses_regions and not config.regions:
        raise InputError(
            "The model was trained on --regions, so it cannot score whole slides. Pass "
            "--regions=DIRECTORY, with regions of the same kind as in training."
        )
    spec = dataclasses.replace(
        spec, tissue_mask_version=TISSUE_MASK_VERSION, uses_regions=bool(config.regions)
    )
    return SlideSource(
        paths=find_slides(path),
        spec=spec,
        config=config,
        thread_count=thread_count,
        qc_directory=qc_directory,
    )


def open_store_source(
    path: Path, requirement: TileRequirement, output_directory: Path, thread_count: int
) -> StoreSource:
    """Opens `--tiles`. The authors' tile directories are converted below `output_directory`."""
    slide_table = qc_directory = None
    if tile_directories.is_upstream_tile_directory(path):
        requirement.resolve_spec(tile_directories.UPSTREAM_TILE_SPEC, path)  # Before the slow copy.
        slide_ids, slides = tile_directories.convert_tile_directories(
            path, output_directory / CONVERTED_TILES_DIRECTORY, thread_count
        )
    else:
        slides = store.open_store(path)
        slide_ids, directory = [slide.slide_id for slide in slides], slides[0].path.parent
        table_path = directory.parent / "slides.csv"
        if path.is_dir() and directory.name == "tiles" and table_path.exists():
            slide_table = files.read_csv(table_path, numeric_columns=("mpp", "tiles"))
            qc_directory = directory.parent / "qc"
            slides = _select_listed_slides(slides, slide_table)
            if slides[0].spec.uses_regions is None:  # Format 1 records it beside the store.
                uses_regions = store.has_region_tiles(directory)
                if uses_regions or any(directory.parent.glob("*config.json")):
                    spec = dataclasses.replace(slides[0].spec, uses_regions=uses_regions)
                    slides = [dataclasses.replace(slide, spec=spec) for slide in slides]
            slide_ids = sorted(slide_table["slide_id"])
    return StoreSource(
        path=path,
        slide_ids=slide_ids,
        slides={slide.slide_id: slide for slide in slides},
        slide_table=slide_table,
        qc_directory=qc_directory,
    ).select_tiles(requirement)


def _select_listed_slides(slides: list[StoredSlide], table: pd.DataFrame) -> list[StoredSlide]:
    """Returns the slides whose status in slides.csv is ok. An unlisted file is an error."""
    statuses = dict(zip(table["slide_id"], table["status"], strict=True))
    if unlisted_paths := [slide.path for slide in slides if slide.slide_id not in statuses]:
        raise InputError(
            f"--tiles: {len(unlisted_paths)} of {len(slides)} tile files are not in the slides.csv "
            f"of the latest tiling (first: {unlisted_paths[0]}). Delete them if those slides were "
            "removed. Otherwise run `dcmil tile` on all slides, which reuses existing tile files."
        )
    if usable_slides := [slide for slide in slides if statuses[slide.slide_id] == "ok"]:
        return usable_slides
    raise InputError("--tiles: no slide has the status ok in slides.csv. Run `dcmil tile` again.")
