"""Writes the heatmap files: `heatmaps/` of `dcmil run`, and `explain/` of `dcmil explain`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.report.heatmaps import exports, gallery, slide_figures, slide_index, viewer
from dcmil_jax.report.heatmaps.canvas import Canvas, decode_jpeg
from dcmil_jax.report.heatmaps.slide_figures import ColorScale, Heatmap
from dcmil_jax.report.heatmaps.tile_scores import TileScores
from dcmil_jax.report.style import create_style
from dcmil_jax.runtime import files
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.tiles.store import StoredSlide

_STUDY_CAPTIONS = {
    "maps": "The patients with the highest and the lowest risk, each scored by the fold that held "
    "them out. Saliency marks the regions that each magnification's branch associates with high "
    "risk. Tile risk is the encoder's log odds of an early event from that tile alone. All rows "
    "share their colour scales, and show the stored tiles of the patient's largest slide.",
    "gallery": "Tiles of the held-out patients with the highest and the lowest risk: from the "
    "slide's highest risk decile for the former, and from its lowest risk decile for the latter.",
}
_FIGURE_SUFFIXES = (".png", ".pdf")
_GALLERY_TILE_PX = 336
_SCALE_DECIMALS = 5


class HeatmapSlide(NamedTuple):
    """One row of the report's heatmap figures."""

    stored_slide: StoredSlide
    scores: TileScores
    title: str
    """It is drawn in report.html, so it must hold no id."""
    is_high_risk: bool


def write_study_heatmaps(directory: Path, slides: Sequence[HeatmapSlide]) -> list[tuple[str, Path]]:
    """Replaces the `maps` and `gallery` figures in `directory`; returns their captions and PNGs.

    All images come from the tile store. A slide with unknown coordinates is only in the gallery.
    """
    if not slides:
        _remove_study_figures(directory, _STUDY_CAPTIONS)
        return []
    heatmaps = [
        Heatmap(slide.title, slide.scores, Canvas.from_stored_slide(slide.stored_slide))
        for slide in slides
        if slide.stored_slide.coordinate_system != "unknown"
    ]
    figures = {}
    with mpl.rc_context(create_style(slide.title for slide in slides)):
        if heatmaps:
            risk_scale = ColorScale.from_scores(heatmap.scores for heatmap in heatmaps)
            names = slides[0].stored_slide.spec.names
            figures["maps"] = slide_figures.draw_saliency_figure(heatmaps, names, risk_scale)
        gallery_rows = [_read_stored_gallery_row(slide) for slide in slides]
        figures["gallery"] = slide_figures.draw_gallery_figure(gallery_rows)
        for name, figure in figures.items():
            slide_figures.save_figure(figure, directory, name)
    _remove_study_figures(directory, _STUDY_CAPTIONS.keys() - figures.keys())
    return [(_STUDY_CAPTIONS[name], directory / f"{name}.png") for name in figures]


def write_explanation(
    directory: Path,
    slide_table: pd.DataFrame,
    load_scores: Callable[[str], TileScores],
    soft_bag_fractions: Callable[[str], np.ndarray | None],
    magnification_names: Sequence[str],
    slide_paths: Mapping[str, Path] | None,
    slide_config: SlideConfig,
    model_id: str = "",
) -> tuple[Figure | None, list[tuple[str, str]]]:
    """Writes slides.csv, viewer.html, each slide's figures, table and GeoJSON, and the gallery.

    Earlier outputs stay, except those of the slides in `slide_table` and, if a new one is drawn,
    the gallery. Nothing is replaced until all new files are written.

    Args:
        directory: The `explain/` directory.
        slide_table: The new rows of slides.csv, plus a `title` column. The rows also get
            `model_id`, and their figures' `color_scale_min` and `color_scale_max`.
        load_scores: Returns the scores of a slide id. Only one slide is in memory at a time.
        soft_bag_fractions: Returns, for each tile of a slide id, the fraction of the ensemble that
            selects it, or None without a soft bag. It is called once per slide, in table order.
        magnification_names: One name per saliency map; empty if the scores have none.
        slide_paths: The slide file of each slide id, or None without --slides.
        slide_config: The settings for opening the slide files.
        model_id: Identifies the model that scored these slides.

    Returns:
        The gallery, or None if no slide has both an image and a risk; and the slide id and the
        reason for each output that was omitted.
    """
    risk_scale = ColorScale.from_scores(map(load_scores, slide_table["slide_id"]))
    scale_min, scale_max = np.round(risk_scale.color_map.get_clim(), _SCALE_DECIMALS)
    new_rows = slide_table.drop(columns="title").assign(
        model_id=model_id, color_scale_min=scale_min, color_scale_max=scale_max
    )
    notes: list[tuple[str, str]] = []
    readable_paths: dict[str, Path] = {}
    with (
        slide_index.stage_explanation(directory, new_rows) as staging_directory,
        mpl.rc_context(create_style(slide_table["title"])),
        create_progress_bar("Drawing", len(slide_table), "slide") as bar,
    ):
        for slide_id, title in zip(slide_table["slide_id"], slide_table["title"], strict=True):
            scores, qupath_origin = load_scores(slide_id), (0, 0)
            um_per_unit = 1.0 if scores.unit == "um" else None
            canvas = Canvas.from_tile_bounds(scores.xy, scores.side, um_per_unit)
            tile_images: dict[int, np.ndarray] = {}
            if slide_paths is not None:
                try:
                    scores, canvas, tile_images, qupath_origin = _align_with_slide(
                        scores, slide_paths.get(slide_id), slide_config
                    )
                    readable_paths[slide_id] = slide_paths[slide_id]
                except SlideError as error:
                    notes.append((slide_id, f"The heatmap is not overlaid on the slide. {error}"))
            if scores.unit == "um":
                reason = "No GeoJSON: the coordinates are micrometres. Pass the slide in --slides."
                notes.append((slide_id, reason))
            heatmap = Heatmap(title, scores, canvas, soft_bag_fractions(slide_id))
            _write_slide_outputs(
                staging_directory, heatmap, qupath_origin, risk_scale, magnification_names
            )
            viewer.write_slide_files(
                staging_directory, heatmap, tile_images, risk_scale, magnification_names
            )
            bar.update()
        figure = _write_gallery(
            staging_directory, slide_table, load_scores, readable_paths, slide_config
        )
    return figure, notes


def _remove_study_figures(directory: Path, names: Iterable[str]) -> None:
    for name in names:
        for suffix in _FIGURE_SUFFIXES:
            (directory / f"{name}{suffix}").unlink(missing_ok=True)


def _align_with_slide(
    scores: TileScores, slide_path: Path | None, slide_config: SlideConfig
) -> tuple[TileScores, Canvas, dict[int, np.ndarray], tuple[int, int]]:
    """Returns the scores in level-0 pixels, a thumbnail, the extreme tiles and QuPath's origin."""
    from dcmil_jax.slides.reader import open_slide

    if slide_path is None:
        raise SlideError("--slides has no file of this name.")
    with open_slide(slide_path, slide_config) as slide:
        scores = scores.convert_to_pixels(slide.mpp)
        if outside_count := np.sum((scores.xy >= slide.dimensions).any(1)):
            raise SlideError(
                f"{outside_count:,} of {len(scores.xy):,} tiles lie outside the slide. Pass the "
                "slide that the features were extracted from."
            )
        tile_images = viewer.read_extreme_tiles(slide, scores)
        return scores, Canvas.from_slide(slide), tile_images, slide.qupath_origin


def _write_slide_outputs(
    directory: Path,
    heatmap: Heatmap,
    qupath_origin: tuple[int, int],
    risk_scale: ColorScale,
    magnification_names: Sequence[str],
) -> None:
    scores, slide_id = heatmap.scores, heatmap.scores.slide_id
    tile_table = exports.create_tile_table(scores, heatmap.soft_bag_fractions, magnification_names)
    files.write_csv(directory / "tiles" / f"{slide_id}.csv", tile_table)
    if scores.unit != "um":
        geojson_path = directory / "qupath" / f"{slide_id}.geojson"
        exports.write_geojson(geojson_path, tile_table, qupath_origin, risk_scale.color_map)
    figure = slide_figures.draw_risk_figure(heatmap, risk_scale)
    slide_figures.save_figure(figure, directory / "risk", slide_id)
    if magnification_names:
        figure = slide_figures.draw_saliency_figure([heatmap], magnification_names)
        slide_figures.save_figure(figure, directory / "saliency", slide_id)


def _write_gallery(
    directory: Path,
    slide_table: pd.DataFrame,
    load_scores: Callable[[str], TileScores],
    slide_paths: Mapping[str, Path],
    slide_config: SlideConfig,
) -> Figure | None:
    """Writes the gallery from each selected patient's largest slide in `slide_paths`."""
    candidates = slide_table[slide_table["slide_id"].isin(list(slide_paths))].dropna(subset="risk")
    candidates = candidates.sort_values("tiles", kind="stable")
    largest_slides = candidates.drop_duplicates("patient_id", keep="last")
    gallery_rows = [
        _read_slide_gallery_row(
            slide_paths[row.slide_id],
            slide_config,
            row.title,
            load_scores(row.slide_id),
            row.is_high_risk,
        )
        for row in gallery.select_extreme_patients(largest_slides).itertuples()
    ]
    if not gallery_rows:
        return None
    figure = slide_figures.draw_gallery_figure(gallery_rows)
    slide_figures.save_figure(figure, directory, "gallery")
    return figure


def _read_slide_gallery_row(
    slide_path: Path, slide_config: SlideConfig, title: str, scores: TileScores, is_high_risk: bool
) -> gallery.GalleryRow:
    from dcmil_jax.slides.reader import open_slide

    with open_slide(slide_path, slide_config) as slide:
        scores = scores.convert_to_pixels(slide.mpp)

        def read_tile(tile_index: int) -> np.ndarray:
            x, y = scores.xy[tile_index]
            return slide.read_tile(x, y, scores.side, _GALLERY_TILE_PX)

        tile_side_um = scores.side * slide.mpp
        return gallery.create_gallery_row(title, scores, is_high_risk, tile_side_um, read_tile)


def _read_stored_gallery_row(slide: HeatmapSlide) -> gallery.GalleryRow:
    def read_tile(tile_index: int) -> np.ndarray:
        (jpeg,) = slide.stored_slide.read_jpegs(-1, slice(tile_index, tile_index + 1))
        return decode_jpeg(jpeg)

    spec = slide.stored_slide.spec
    return gallery.create_gallery_row(
        slide.title, slide.scores, slide.is_high_risk, spec.mpp * spec.tile_px, read_tile
    )
