"""An image of a slide with its coordinate system, and the overlay of tile values on it."""

import dataclasses
import math
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
from matplotlib.cm import ScalarMappable

from dcmil_jax.slides.pixels import resize_image
from dcmil_jax.tiles.store import StoredSlide

if TYPE_CHECKING:
    from dcmil_jax.slides.reader import Slide

_MAX_SIDE_PX = 700
_THUMBNAIL_SIDE_PX = 3000  # For zooming in viewer.html. The figures downsample it.
_MAX_GRID_SIDE_PX = 1024
_MAX_GRID_TILE_PX = 32
_MARGIN_FRACTION = 0.04
_OVERLAY_OPACITY = 0.8
_PIXEL_BATCH_SIZE = 2**20


@dataclasses.dataclass(frozen=True)
class Canvas:
    """An RGB image of the rectangle from `origin` to `origin + extent`, in the tiles' unit."""

    rgb: np.ndarray
    origin: np.ndarray
    """The x and y of the top-left corner."""
    extent: np.ndarray
    """The width and the height."""
    um_per_unit: float | None
    """The length of the tiles' unit in micrometres, if it is known."""

    @classmethod
    def from_tile_bounds(cls, xy: np.ndarray, side: float, um_per_unit: float | None) -> Self:
        """Returns a white canvas that covers the tiles and a margin."""
        margin = _MARGIN_FRACTION * (np.ptp(xy, axis=0).max() + side)
        extent = np.ptp(xy, axis=0) + side + 2 * margin
        width, height = _compute_image_size(extent, _MAX_SIDE_PX)
        white_image = np.full((height, width, 3), 255, np.uint8)
        return cls(white_image, xy.min(0) - margin, extent, um_per_unit)

    @classmethod
    def from_tile_grid(cls, xy: np.ndarray, side: float) -> Self:
        """Returns a white canvas whose pixel edges coincide with the edges of a grid of tiles."""
        tile_counts = np.ptp(xy, axis=0) / side + 1
        max_tile_px = min(_MAX_GRID_TILE_PX, _MAX_GRID_SIDE_PX / tile_counts.max())
        tile_px = 2.0 ** math.floor(math.log2(max_tile_px))
        size_px = np.maximum(np.rint(tile_counts * tile_px), 1).astype(int)
        white_image = np.full((size_px[1], size_px[0], 3), 255, np.uint8)
        return cls(white_image, xy.min(0), size_px * side / tile_px, None)

    @classmethod
    def from_slide(cls, slide: "Slide") -> Self:
        """Returns a thumbnail of the slide's scanned region, no finer than level 0."""
        origin, extent = np.reshape(slide.bounds, (2, 2))
        # The thumbnail is read from (0, 0) and then cropped. The second term limits its size.
        downsample = max(1, max(extent.max(), (origin + extent).max() / 2) / _THUMBNAIL_SIDE_PX)
        start_px = (origin // downsample).astype(int)
        end_px = np.ceil((origin + extent) / downsample).astype(int)
        thumbnail = slide.read_thumbnail(tuple(end_px * downsample), tuple(end_px.tolist()))
        rgb = thumbnail[start_px[1] :, start_px[0] :]
        return cls(rgb, start_px * downsample, (end_px - start_px) * downsample, slide.mpp)

    @classmethod
    def from_stored_slide(cls, slide: StoredSlide) -> Self:
        """Returns a mosaic of the stored tiles."""
        side, spec = slide.tile_side_level0, slide.spec
        canvas = cls.from_tile_bounds(slide.coordinates, side, spec.mpp * spec.tile_px / side)
        boxes = canvas.compute_pixel_boxes(slide.coordinates, side).tolist()
        # Decode the coarsest magnification that needs no upsampling, or else the finest.
        box_width = boxes[0][2] - boxes[0][0]
        magnification_index = int(np.searchsorted(spec.sizes_px[:-1], box_width))
        tiles = slide.stream_tiles([magnification_index]).tiles
        for (left, top, right, bottom), tile in zip(boxes, tiles, strict=True):
            image = decode_jpeg(tile.images[0])
            canvas.rgb[top:bottom, left:right] = resize_image(image, right - left, bottom - top)
        return canvas

    def compute_pixel_boxes(self, xy: np.ndarray, side: float) -> np.ndarray:
        """Returns (tile, 4): left, top, right and bottom in `rgb`, at least one pixel apart."""
        image_size = np.array(self.rgb.shape[1::-1])
        top_left = np.rint((xy - self.origin) * image_size / self.extent)
        bottom_right = np.rint((xy + side - self.origin) * image_size / self.extent)
        return np.hstack([top_left, np.maximum(bottom_right, top_left + 1)]).astype(int)

    def rasterize_values(self, xy: np.ndarray, side: float, values: np.ndarray) -> np.ndarray:
        """Returns the mean of `values`, (tile,) or (tile, cell, cell), over each pixel's tiles.

        NaN values are ignored, and a pixel without a value is NaN.
        """
        cells = values[:, None, None] if values.ndim == 1 else values
        height, width = self.rgb.shape[:2]
        boxes = self.compute_pixel_boxes(xy, side)
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        sums, counts = np.zeros((2, height * width))
        # Rounding gives the boxes a few distinct sizes. Those of one size are added as an array.
        for box_width, box_height in np.unique(box_sizes, axis=0):
            tile_indices = np.flatnonzero((box_sizes == (box_width, box_height)).all(1))
            y_offsets, x_offsets = np.ogrid[:box_height, :box_width]
            cell_y = y_offsets * cells.shape[1] // box_height
            cell_x = x_offsets * cells.shape[2] // box_width
            batch_count = 1 + len(tile_indices) * box_width * box_height // _PIXEL_BATCH_SIZE
            for batch in np.array_split(tile_indices, batch_count):
                x = boxes[batch, 0, None, None] + x_offsets
                y = boxes[batch, 1, None, None] + y_offsets
                pixel_values = cells[batch][:, cell_y, cell_x]
                is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
                pixel_mask = is_inside & ~np.isnan(pixel_values)
                pixel_indices = (y * width + x)[pixel_mask]
                sums += np.bincount(pixel_indices, pixel_values[pixel_mask], minlength=len(sums))
                counts += np.bincount(pixel_indices, minlength=len(counts))
        means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
        return means.astype(np.float32).reshape(height, width)

    def render_overlay(
        self, xy: np.ndarray, side: float, values: np.ndarray, color_map: ScalarMappable
    ) -> np.ndarray:
        """Returns `values` in color over `rgb` in grayscale, so that stain shifts no color."""
        raster = self.rasterize_values(xy, side, values)
        grayscale = cv2.cvtColor(cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        colors = np.ascontiguousarray(color_map.to_rgba(raster, bytes=True)[..., :3])
        blended = cv2.addWeighted(colors, _OVERLAY_OPACITY, grayscale, 1 - _OVERLAY_OPACITY, 0)
        return np.where(np.isnan(raster)[..., None], grayscale, blended)

    def resize_image(self, max_side_px: int) -> Self:
        """Returns the same rectangle with an image whose longer side is `max_side_px`."""
        width, height = _compute_image_size(self.extent, max_side_px)
        return dataclasses.replace(self, rgb=resize_image(self.rgb, width, height))


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB))


def _compute_image_size(extent: np.ndarray, max_side_px: int) -> list[int]:
    return [max(1, round(side * max_side_px / extent.max())) for side in extent]
