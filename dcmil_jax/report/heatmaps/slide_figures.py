"""The saliency, risk and gallery figures. Draw and save them under `style.create_style`.

Panel positions are computed explicitly, because Matplotlib's layout engines take longer than the
drawing itself.
"""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from dcmil_jax.report.heatmaps import gallery
from dcmil_jax.report.heatmaps.canvas import Canvas
from dcmil_jax.report.heatmaps.tile_scores import TileScores
from dcmil_jax.report.style import escape_missing_glyphs
from dcmil_jax.runtime import files

# Lengths in inches.
_FIGURE_WIDTH = 7.0
_PADDING = 0.08
_TEXT_LINE_HEIGHT = 0.17
_COLORBAR_ROW_HEIGHT = 0.55
_SCALE_BAR_HEIGHT = 0.2

_MAX_ASPECT_RATIO = 1.5
# The figures that are drawn for every slide use the lower resolution, which halves their cost.
_PER_SLIDE_DPI = 200
_PRINT_DPI = 300
_MIN_RISK_HALF_RANGE = 1e-3
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])

SALIENCY_COLOR_MAP = ScalarMappable(Normalize(0, 1), "viridis")
SOFT_BAG_COLOR_MAP = ScalarMappable(Normalize(0, 1), "summer_r")


class Heatmap(NamedTuple):
    """The content of one slide's figures."""

    title: str
    scores: TileScores
    canvas: Canvas
    soft_bag_fractions: np.ndarray | None = None
    """(tile,): the fraction of the ensemble's models whose soft bag contains each tile."""


@dataclasses.dataclass(frozen=True)
class ColorScale:
    """The color map of tile risks that all slides of one command share."""

    color_map: ScalarMappable
    label: str

    @classmethod
    def from_scores(cls, slides: Iterable[TileScores]) -> Self:
        """Returns a symmetric scale that covers 98% of the tiles, with slides weighted equally.

        An encoder's log odds are centered on 0. A survival model's instance risks have no natural
        center, so they are centered on their median.
        """
        quantiles, is_log_odds = [], False
        for scores in slides:
            quantiles.append(np.quantile(scores.risk, np.linspace(0, 1, 201)))
            is_log_odds = bool(scores.saliency)
        center = 0.0 if is_log_odds else float(np.median(quantiles))
        deviations = np.abs(np.array(quantiles) - center)
        half_range = max(float(np.quantile(deviations, 0.98)), _MIN_RISK_HALF_RANGE)
        color_map = ScalarMappable(Normalize(center - half_range, center + half_range), "RdYlBu_r")
        return cls(color_map, "Tile risk (log odds)" if is_log_odds else "Tile risk")


class _FigureGrid:
    """Titled rows of equally wide panels, above an optional row of colorbars."""

    def __init__(
        self,
        titles: Sequence[str],
        aspect_ratios: Sequence[float],
        column_count: int,
        dpi: int,
        has_colorbars: bool = True,
    ) -> None:
        """`aspect_ratios` holds the height divided by the width of each row's panels."""
        self.panel_width = (_FIGURE_WIDTH - _PADDING) / column_count - _PADDING
        self._panel_heights = self.panel_width * np.minimum(aspect_ratios, _MAX_ASPECT_RATIO)
        titles = [textwrap.fill(escape_missing_glyphs(title), 80) for title in titles]
        # A row's header holds its title and one more line, for the panel titles.
        header_heights = [_PADDING + _TEXT_LINE_HEIGHT * (text.count("\n") + 2) for text in titles]
        row_heights = header_heights + self._panel_heights + _SCALE_BAR_HEIGHT
        row_offsets = np.cumsum([0, *row_heights])
        self._height = row_offsets[-1] + (_COLORBAR_ROW_HEIGHT if has_colorbars else 0)
        self._panel_bottoms = self._height - row_offsets[1:] + _SCALE_BAR_HEIGHT
        self.figure = Figure((_FIGURE_WIDTH, self._height), dpi)
        for title, offset in zip(titles, row_offsets[:-1], strict=True):
            x, y = _PADDING / _FIGURE_WIDTH, 1 - (offset + _PADDING) / self._height
            self.figure.text(x, y, title, va="top", size=9)

    def add_panel(self, row: int, column: int, title: str, rgb: np.ndarray, canvas: Canvas) -> Axes:
        """Shows `rgb` in the coordinates of `canvas`. The first column gets a scale bar."""
        left = _PADDING + column * (self.panel_width + _PADDING)
        bottom = self._panel_bottoms[row]
        axes = self._add_axes(left, bottom, self.panel_width, self._panel_heights[row])
        (x, y), (width, height) = canvas.origin, canvas.extent
        axes.imshow(rgb, extent=(x, x + width, y + height, y), interpolation="none")
        axes.set_autoscale_on(False)
        axes.set_axis_off()
        axes.set_title(title, size=8, y=1, pad=3)
        if column == 0:
            _draw_scale_bar(axes, canvas)
        return axes

    def add_colorbar(
        self, color_map: ScalarMappable, label: str, center: float, is_clipped: bool = True
    ) -> None:
        """`center` is a fraction of the figure's width. A clipped scale has arrows at its ends."""
        axes = self._add_axes(center * _FIGURE_WIDTH - 1.2, _COLORBAR_ROW_HEIGHT - 0.14, 2.4, 0.09)
        colorbar = self.figure.colorbar(
            # A colorbar registers callbacks on its mappable, so it gets a copy of a shared one.
            ScalarMappable(Normalize(*color_map.get_clim()), color_map.get_cmap()),
            cax=axes,
            orientation="horizontal",
            extend="both" if is_clipped else "neither",
            ticks=MaxNLocator(5, steps=[1, 2, 5, 10]),
        )
        colorbar.set_label(label, size=8, labelpad=2)
        axes.tick_params(labelsize=8, length=2, pad=2)

    def _add_axes(self, left: float, bottom: float, width: float, height: float) -> Axes:
        """Adds axes at a position in inches."""
        x_scale, y_scale = _FIGURE_WIDTH, self._height
        rectangle = (left / x_scale, bottom / y_scale, width / x_scale, height / y_scale)
        return self.figure.add_axes(rectangle)


def draw_saliency_figure(
    heatmaps: Sequence[Heatmap],
    magnification_names: Sequence[str],
    risk_scale: ColorScale | None = None,
) -> Figure:
    """Draws the paper's Figure 4: one row per slide, with its saliency at each magnification.

    With `risk_scale`, each row ends with the risk map and the figure has print resolution.
    """
    column_count = len(magnification_names) + (2 if risk_scale else 1)
    dpi = _PRINT_DPI if risk_scale else _PER_SLIDE_DPI
    grid, canvases = _create_grid(heatmaps, column_count, dpi)
    for row, (heatmap, canvas) in enumerate(zip(heatmaps, canvases, strict=True)):
        scores = heatmap.scores
        grid.add_panel(row, 0, "Slide", canvas.rgb, canvas)
        overlays = [
            (f"Saliency at {name}", maps, SALIENCY_COLOR_MAP)
            for name, maps in zip(magnification_names, scores.saliency, strict=True)
        ]
        if risk_scale:
            overlays.append(("Tile risk", scores.risk, risk_scale.color_map))
        for column, (title, values, color_map) in enumerate(overlays, start=1):
            rgb = canvas.render_overlay(scores.xy, scores.side, values, color_map)
            grid.add_panel(row, column, title, rgb, canvas)
    grid.add_colorbar(SALIENCY_COLOR_MAP, "Saliency", 0.3 if risk_scale else 0.5, is_clipped=False)
    if risk_scale:
        grid.add_colorbar(risk_scale.color_map, risk_scale.label, 0.78)
    return grid.figure


def draw_risk_figure(heatmap: Heatmap, risk_scale: ColorScale) -> Figure:
    """Draws the risk map beside the slide, on which the soft bag's tiles, if any, are outlined."""
    grid, (canvas,) = _create_grid([heatmap], 2, _PER_SLIDE_DPI)
    scores, fractions = heatmap.scores, heatmap.soft_bag_fractions
    overlay = canvas.render_overlay(scores.xy, scores.side, scores.risk, risk_scale.color_map)
    grid.add_panel(0, 0, "Tile risk", overlay, canvas)
    grid.add_colorbar(risk_scale.color_map, risk_scale.label, 0.25)

    slide_image = canvas.rgb
    if slide_image.min() == 255:  # The canvas is blank, so show the tiles in gray.
        tile_mask = ~np.isnan(canvas.rasterize_values(scores.xy, scores.side, scores.risk))
        slide_image = np.where(tile_mask[..., None], np.uint8(222), slide_image)
    if fractions is None:
        grid.add_panel(0, 1, "Slide", slide_image, canvas)
        return grid.figure

    # In ascending order, so that the most often selected tiles are drawn on top.
    selected_tiles = np.argsort(fractions)[np.sum(fractions == 0) :]
    title = f"Soft bag: {len(selected_tiles):,} of {len(fractions):,} tiles"
    axes = grid.add_panel(0, 1, title, slide_image, canvas)
    color_map = SOFT_BAG_COLOR_MAP
    outlines = list(scores.xy[selected_tiles, None] + scores.side * _UNIT_SQUARE)
    for colors, line_width in (("k", 2.2), (color_map.to_rgba(fractions[selected_tiles]), 1.3)):
        axes.add_collection(PolyCollection(outlines, fc="none", ec=colors, lw=line_width))
    label = "Fraction of the ensemble that selects the tile"
    grid.add_colorbar(color_map, label, 0.75, is_clipped=False)
    return grid.figure


def draw_gallery_figure(rows: Sequence[gallery.GalleryRow]) -> Figure:
    """Draws the paper's Table S2: one row of tiles per patient."""
    titles, aspect_ratios = [row.title for row in rows], [1.0] * len(rows)
    grid = _FigureGrid(
        titles, aspect_ratios, gallery.TILES_PER_ROW, _PRINT_DPI, has_colorbars=False
    )
    for row_index, row in enumerate(rows):
        for column, (rgb, risk) in enumerate(zip(row.images, row.risks, strict=True)):
            canvas = Canvas(rgb, np.zeros(2), np.ones(2), row.tile_side_um)
            grid.add_panel(row_index, column, f"Tile risk {gallery.format_risk(risk)}", rgb, canvas)
    return grid.figure


def save_figure(figure: Figure, directory: Path, name: str) -> None:
    """Writes NAME.pdf and NAME.png, with fast PNG compression: a cohort has thousands."""
    with files.write_file_atomically(directory / f"{name}.pdf") as temporary_path:
        figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})
    with files.write_file_atomically(directory / f"{name}.png") as temporary_path:
        figure.savefig(temporary_path, format="png", dpi="figure", pil_kwargs={"compress_level": 1})


def _create_grid(
    heatmaps: Sequence[Heatmap], column_count: int, dpi: int
) -> tuple[_FigureGrid, list[Canvas]]:
    """Returns a grid with one row per heatmap, and the canvases at the resolution of its panels."""
    aspect_ratios = [heatmap.canvas.extent[1] / heatmap.canvas.extent[0] for heatmap in heatmaps]
    grid = _FigureGrid([heatmap.title for heatmap in heatmaps], aspect_ratios, column_count, dpi)
    max_sides_px = grid.panel_width * dpi * np.clip(aspect_ratios, 1, _MAX_ASPECT_RATIO)
    canvases = [
        heatmap.canvas.resize_image(round(max_side_px))
        for heatmap, max_side_px in zip(heatmaps, max_sides_px, strict=True)
    ]
    return grid, canvases


def _draw_scale_bar(axes: Axes, canvas: Canvas) -> None:
    """Draws a bar of a round length, at most a third of the panel's width, below `axes`."""
    panel_width = canvas.extent[0] * (canvas.um_per_unit or 1)
    max_length = panel_width / 3
    magnitude = 10.0 ** math.floor(math.log10(max_length))
    length = magnitude * max(step for step in (0.5, 1, 2, 5) if step * magnitude <= max_length)
    if not canvas.um_per_unit:
        label = f"{length:,g} px"
    elif length >= 1000:
        label = f"{length / 1000:g} mm"
    else:
        label = f"{length:g} \N{MICRO SIGN}m"
    bar_end = length / panel_width
    axes.annotate(
        label,
        xy=(bar_end, 0),
        xytext=(3, -7),
        xycoords="axes fraction",
        textcoords="offset points",
        va="center",
        size=7,
    )
    transform = axes.transAxes + ScaledTranslation(0, -6.5 / 72, axes.figure.dpi_scale_trans)
    axes.plot([0, bar_end], [0, 0], "k", transform=transform, clip_on=False, solid_capstyle="butt")
