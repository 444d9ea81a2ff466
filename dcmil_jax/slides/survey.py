"""The work of tiling a slide, from its header and its thumbnail."""

from pathlib import Path
from typing import NamedTuple

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.slides.reader import RegionReader, Slide
from dcmil_jax.slides.regions import read_regions
from dcmil_jax.slides.resolution import MppOverrides
from dcmil_jax.slides.tile_grid import compute_tile_grid
from dcmil_jax.tiles.spec import TileSpec


class SlideSurvey(NamedTuple):
    tile_count: int
    """It includes tiles that extraction would drop as blurred or corrupt."""
    decoding_cost: float
    """The source pixels of one tile, times `Pyramid.get_decoding_cost`."""


def survey_slide(
    slide_id: str, path: Path, spec: TileSpec, slide_config: SlideConfig, read_thumbnail: bool
) -> SlideSurvey | None:
    """Raises `SlideError` if tiling would. Without `read_thumbnail`, it only opens the slide."""
    with Slide(slide_id, path, MppOverrides.from_flag(slide_config.slide_mpp)) as slide:
        regions = (
            read_regions(slide_config.regions, slide_id, path) if slide_config.regions else None
        )
        if not read_thumbnail:
            return None
        grid = compute_tile_grid(slide, spec, regions, thread_count=1)
        if not len(grid.cells):
            raise SlideError("No tile has enough tissue (--min_tissue).")
        side_level0 = grid.tile_side_level0
        level = RegionReader(slide.pyramid, side_level0 / spec.tile_px, use_fallback=False).level
        source_pixel_count = (side_level0 / level.downsample) ** 2
        return SlideSurvey(
            len(grid.cells), source_pixel_count * slide.pyramid.get_decoding_cost(level)
        )
