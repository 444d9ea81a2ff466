"""Selects a slide's tiles: the cells that contain tissue, on a grid from the level-0 origin."""

import dataclasses
import math
from collections.abc import Sequence

import cv2
import numpy as np

from dcmil_jax.errors import SlideError
from dcmil_jax.slides.pixels import encode_jpeg, resize_image
from dcmil_jax.slides.pyramid import GRAYSCALE_REASON
from dcmil_jax.slides.reader import Slide
from dcmil_jax.slides.regions import Regions, rasterize_regions
from dcmil_jax.slides.tissue import estimate_background_color, is_grayscale, segment_tissue
from dcmil_jax.tiles.spec import TileSpec

MAX_GRID_CELLS = 16_000_000
MAX_TILES = 2_000_000
_MAX_UPSAMPLING = 1.25
_MAX_THUMBNAIL_PIXELS = 24_000_000
_QC_SIDE_PX, _QC_JPEG_QUALITY = 1024, 85
_TILE_OUTLINE_COLOR, _REGION_OUTLINE_COLOR = (0, 110, 60), (230, 159, 0)
_DROPPED_OUTLINE_COLOR = (0, 90, 255)


@dataclasses.dataclass(frozen=True, eq=False)
class TileGrid:
    tile_side_level0: float
    cells: np.ndarray
    """(tile, 2): the column and row of each selected tile, in row-major order."""
    shape: tuple[int, int]
    """The row count and the column count."""
    background_color: np.ndarray
    qc_thumbnail: np.ndarray
    """RGB, with the regions outlined."""

    def render_qc_jpeg(self, dropped_cells: Sequence[tuple[int, int]]) -> bytes:
        """Returns the thumbnail with tiles outlined in green, and `dropped_cells` in blue."""
        is_selected, is_dropped = np.zeros((2, *self.shape), bool)
        is_selected[self.cells[:, 1], self.cells[:, 0]] = True
        for column, row in dropped_cells:
            is_dropped[row, column] = True
        rgb = self.qc_thumbnail.copy()
        if dropped_cells:
            _draw_cell_outlines(rgb, is_dropped, _DROPPED_OUTLINE_COLOR)
        _draw_cell_outlines(rgb, is_selected & ~is_dropped, _TILE_OUTLINE_COLOR)
        return encode_jpeg(rgb, _QC_JPEG_QUALITY)


def compute_tile_grid(
    slide: Slide, spec: TileSpec, regions: Regions | None, thread_count: int
) -> TileGrid:
    """Selects tiles that lie within the slide, have `spec.min_tissue` and are not mostly ink.

    Unless `regions` is None, more than half of a tile must also lie within them.
    """
    if slide.mpp > spec.mpp * _MAX_UPSAMPLING:
        raise SlideError(
            f"At {slide.mpp:.3g} um/px the slide is too coarse for tiles of --mpp={spec.mpp:g}. "
            "Use a finer scan or, if its metadata is wrong, a --slide_mpp table of slide_id,mpp."
        )
    side_level0 = spec.tile_px * spec.mpp / slide.mpp
    column_count, row_count = (math.ceil(length / side_level0) for length in slide.dimensions)
    _validate_count(column_count * row_count, "grid cells", MAX_GRID_CELLS)
    cell_px = 16 if spec.tile_px >= 512 else 8
    while column_count * row_count * cell_px**2 > _MAX_THUMBNAIL_PIXELS:
        cell_px //= 2
    thumbnail = slide.read_thumbnail(
        (column_count * side_level0, row_count * side_level0),
        (column_count * cell_px, row_count * cell_px),
        thread_count,
    )

    def compute_cell_fractions(mask: np.ndarray) -> np.ndarray:
        cell_sums = mask.reshape(row_count, cell_px, column_count, cell_px).sum(axis=(1, 3))
        return cell_sums / (255 * cell_px**2)

    if is_grayscale(thumbnail):
        raise SlideError(GRAYSCALE_REASON)
    background_color = estimate_background_color(thumbnail)
    tissue_mask, ink_mask = segment_tissue(thumbnail, background_color)
    is_selected = compute_cell_fractions(tissue_mask) >= spec.min_tissue
    is_selected &= compute_cell_fractions(ink_mask) <= 0.5
    is_selected &= _compute_bounds_mask(slide, 0, column_count, side_level0)
    is_selected &= _compute_bounds_mask(slide, 1, row_count, side_level0)[:, None]
    region_mask = None
    if regions is not None:
        downsample = side_level0 / cell_px
        region_mask = rasterize_regions(regions, slide.qupath_origin, downsample, ink_mask.shape)
        if not region_mask.any():
            raise SlideError(
                "--regions: all annotations lie outside the slide or within Ignore* areas. Check "
                "that the GeoJSON file belongs to this slide."
            )
        is_selected &= compute_cell_fractions(region_mask) > 0.5
    _validate_count(int(is_selected.sum()), "tiles", MAX_TILES)
    return TileGrid(
        tile_side_level0=side_level0,
        cells=np.argwhere(is_selected)[:, ::-1],
        shape=(row_count, column_count),
        background_color=background_color,
        qc_thumbnail=_create_qc_thumbnail(thumbnail, region_mask),
    )


def _validate_count(count: int, unit: str, max_count: int) -> None:
    if count > max_count:
        raise SlideError(
            f"The slide has {count:,} {unit}, over the limit of {max_count:,}. "
            "Increase --tile_px or --mpp."
        )


def _compute_bounds_mask(
    slide: Slide, axis: int, cell_count: int, side_level0: float
) -> np.ndarray:
    """Masks the cells along `axis` (0 is x) that end in level 0 and are centered in its bounds."""
    starts = np.arange(cell_count) * side_level0
    center_offsets = starts + side_level0 / 2 - slide.bounds[axis]
    is_complete = starts + side_level0 < slide.dimensions[axis] + 0.5
    return is_complete & (center_offsets >= 0) & (center_offsets <= slide.bounds[axis + 2])


def _create_qc_thumbnail(thumbnail: np.ndarray, region_mask: np.ndarray | None) -> np.ndarray:
    scale = min(_QC_SIDE_PX / max(thumbnail.shape), 4)
    height, width = (max(1, round(length * scale)) for length in thumbnail.shape[:2])
    rgb = resize_image(thumbnail, width, height).copy()
    if region_mask is not None:
        resized_mask = cv2.resize(region_mask, (width, height), interpolation=cv2.INTER_NEAREST)
        rgb[_compute_outline(resized_mask, 5)] = _REGION_OUTLINE_COLOR
    return rgb


def _draw_cell_outlines(rgb: np.ndarray, is_selected: np.ndarray, color: tuple[int, ...]) -> None:
    height, width = rgb.shape[:2]
    row_count, column_count = is_selected.shape
    row_indices = np.arange(height) * row_count // height
    column_indices = np.arange(width) * column_count // width
    tile_mask = is_selected[row_indices][:, column_indices]
    line_mask = _compute_outline(tile_mask, 2)
    if width >= 8 * column_count:  # Cells are large enough for grid lines.
        line_mask |= tile_mask & (np.diff(row_indices, prepend=-1) > 0)[:, None]
        line_mask |= tile_mask & (np.diff(column_indices, prepend=-1) > 0)
    rgb[line_mask] = color


def _compute_outline(mask: np.ndarray, kernel_size: int) -> np.ndarray:
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_GRADIENT, kernel) > 0
