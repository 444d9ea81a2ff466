"""The generated files that the rows read: tile stores, JPEG files, slides, bags and models.

The tissue is periodic, so the TIFF tiles of a slide point into a small pool of bytes. A huge slide
therefore takes little disk space, and a reader still decodes every tile.
"""

import dataclasses
import functools
import io
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import h5py
import numpy as np
import tifffile
from PIL import Image

from dcmil_jax.slides.pixels import encode_jpeg, resize_image
from dcmil_jax.slides.synthetic import draw_textures
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile
from experiments.benchmarks.timing import Job, JobRunner, is_installed
from experiments.benchmarks.workloads import Sizes

_DISTINCT_TILE_COUNT = 128
_DISTINCT_BAG_COUNT = 25
_TIFF_TILE_PX = 240
_TEXTURE_PX = 1920
_BACKGROUND_VALUE = 243
_NOISE_STD = 9
"""With this noise, the texture's JPEGs are as large as those of real tissue."""

type _Span = tuple[int, int, int]
"""Along one axis: a TIFF tile's offset in the texture, and the start and stop of its tissue."""


class SlideFormat(NamedTuple):
    zoom: int
    """Level-0 pixels in one pixel at 20x."""
    tiff_compression: int
    pillow_options: dict[str, Any]
    extra_px: int = 0
    """Added to each side. Where 4 does not divide the sides, as on most scans, the second level's
    downsample is slightly above 4, and DeepZoom reads its 10x tiles from level 0."""


_JPEG = {"format": "JPEG", "quality": 70, "keep_rgb": True}
_JPEG_2000 = {"format": "JPEG2000", "no_jp2": True, "irreversible": True, "mct": 1}
DEFAULT_SLIDE_FORMAT = "20x JPEG"
SLIDE_FORMATS = {
    DEFAULT_SLIDE_FORMAT: SlideFormat(1, 7, _JPEG),
    "40x JPEG": SlideFormat(2, 7, _JPEG),
    "40x JPEG, odd sides": SlideFormat(2, 7, _JPEG, extra_px=3),
    "40x JPEG 2000": SlideFormat(2, 33005, _JPEG_2000 | {"quality_layers": [12]}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkInputs:
    """One run's settings. Each `prepare_` method writes its files once, and returns their path."""

    sizes: Sizes
    directory: Path
    runner: JobRunner
    is_cpu: bool = True
    should_compile: bool = False
    """Whether the tuned baseline uses `torch.compile`."""
    user_slides: Path | None = None

    @functools.cached_property
    def _tile_jpegs(self) -> list[tuple[bytes, ...]]:
        """For each distinct tile, one JPEG a magnification."""
        spec, texture = self.sizes.tile_spec, _generate_texture(zoom=1)
        rng, tile_jpegs = np.random.default_rng(0), []
        for y, x in rng.integers(len(texture) - spec.tile_px, size=(_DISTINCT_TILE_COUNT, 2)):
            crop = texture[y : y + spec.tile_px, x : x + spec.tile_px]
            images = (resize_image(crop, size_px, size_px) for size_px in spec.sizes_px)
            tile_jpegs.append(tuple(encode_jpeg(image, spec.jpeg_quality) for image in images))
        return tile_jpegs

    def prepare_store(self, slide_count: int, tile_count: int) -> Path:
        """The slides are hard links to one file of `tile_count` tiles."""
        directory, spec = self.directory / f"store-{slide_count}-{tile_count}", self.sizes.tile_spec
        if not directory.exists():
            path = directory / f"slide0{store.SUFFIX}"
            tiles = (
                Tile(index * spec.tile_px, 0, self._tile_jpegs[index % _DISTINCT_TILE_COUNT])
                for index in range(tile_count)
            )
            slide = SlideTiles(slide_id=path.stem, tile_side_level0=spec.tile_px, tiles=tiles)
            store.write_slide(path, slide, spec, source_key="generated", metadata={})
            for slide_index in range(1, slide_count):
                path.with_stem(f"slide{slide_index}").hardlink_to(path)
        return directory

    def prepare_jpeg_files(self) -> Path:
        """The tiles of the stores, as `<magnification>/<tile index>.jpg`."""
        directory = self.directory / "jpeg_files"
        if not directory.exists():
            for magnification_index, name in enumerate(self.sizes.tile_spec.names):
                (directory / name).mkdir(parents=True)
                for tile_index, jpegs in enumerate(self._tile_jpegs):
                    (directory / name / f"{tile_index}.jpg").write_bytes(jpegs[magnification_index])
        return directory

    def prepare_slide(self, grid: tuple[int, int], format_name: str = DEFAULT_SLIDE_FORMAT) -> Path:
        """The tissue covers the columns and rows of tiles in `grid`, with a margin of one tile."""
        side = self.sizes.tile_px * SLIDE_FORMATS[format_name].zoom
        right, bottom = ((count + 1) * side for count in grid)
        size, tissue_box = (right + side, bottom + side), (side, side, right, bottom)
        return self.prepare_custom_slide(format_name, size, tissue_box)

    def prepare_custom_slide(
        self, format_name: str, size: tuple[int, int], tissue_box: tuple[int, int, int, int]
    ) -> Path:
        """Writes nothing without OpenSlide, since every job that reads a slide is then skipped."""
        path = self.directory / f"{format_name} {size[0]}x{size[1]}.svs"
        if is_installed("openslide") and not path.exists():
            _write_slide(path, format_name, size, tissue_box)
        return path

    def prepare_model(self, fold_count: int) -> Path:
        self.runner.run_job(Job("jax_jobs:write_models", (self.sizes, self.directory / "models")))
        return self.directory / "models" / str(fold_count)

    def prepare_ragged_bags(self) -> Path:
        """Writes float16 feature files of log-normal lengths, the median 1/20 of the maximum.

        Bags of one length are hard links to one file.
        """
        patient_count, max_length, feature_dim = self.sizes.ragged_bags_shape
        directory, rng = self.directory / "ragged_bags", np.random.default_rng(0)
        buckets = np.geomspace(max(4, max_length / 400), max_length, _DISTINCT_BAG_COUNT).round()
        bucket_indices = rng.normal(len(buckets) // 2, len(buckets) / 6, patient_count).round()
        lengths = buckets.take(bucket_indices.astype(int), mode="clip").astype(int)
        lengths[0] = max_length
        features = rng.random((max_length, feature_dim), np.float32).astype(np.float16)
        directory.mkdir()
        paths_by_length: dict[int, Path] = {}
        for patient_index, length in enumerate(lengths):
            path = directory / f"{patient_index:04d}.h5"
            if length in paths_by_length:
                path.hardlink_to(paths_by_length[length])
                continue
            paths_by_length[length] = path
            with h5py.File(path, "w") as file:
                file["features"] = features[-length:]
        return directory


def _write_slide(
    path: Path, format_name: str, size: tuple[int, int], tissue_box: tuple[int, int, int, int]
) -> None:
    """Writes an Aperio slide. `size` is width and height; `tissue_box` left, top, right, bottom."""
    zoom, compression, _, extra_px = SLIDE_FORMATS[format_name]
    size = size[0] + extra_px, size[1] + extra_px
    downsamples = [1, 4, *(factor for factor in (16, 32) if max(size) // factor >= 512)]
    source_indices_by_level = []
    with tifffile.TiffWriter(path) as writer:
        for downsample in downsamples:
            width, height = (side // downsample for side in size)
            left, top, right, bottom = (edge // downsample for edge in tissue_box)
            period = _TEXTURE_PX // downsample
            tile_spans = itertools.product(
                _compute_spans(height, top, bottom, period),
                _compute_spans(width, left, right, period),
            )
            first_indices: dict[tuple[_Span, _Span], int] = {}
            source_indices = [first_indices.setdefault(s, i) for i, s in enumerate(tile_spans)]
            source_indices_by_level.append(source_indices)
            encoded_tiles = {
                index: _encode_tiff_tile(format_name, downsample, *spans)
                for spans, index in first_indices.items()
            }
            writer.write(
                (encoded_tiles.get(index, b"") for index in range(len(source_indices))),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(_TIFF_TILE_PX, _TIFF_TILE_PX),
                compression="zlib",  # Overwritten below: tifffile needs a codec for any other.
                photometric="rgb",
                description=f"Aperio format, generated|AppMag = {20 * zoom}|MPP = {0.5 / zoom}",
                metadata=None,
            )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page, source_indices in zip(tiff.pages, source_indices_by_level, strict=True):
            tags = page.aspage().tags
            for tag in (tags["TileOffsets"], tags["TileByteCounts"]):
                tag.overwrite(np.take(tag.value, source_indices).tolist())
            tags["Compression"].overwrite(compression)


def _compute_spans(length: int, tissue_start: int, tissue_stop: int, period: int) -> list[_Span]:
    """Returns the span of each TIFF tile along one axis. It is (0, 0, 0) without tissue."""
    offsets = np.arange(0, length, _TIFF_TILE_PX)
    starts, stops = (
        (edge - offsets).clip(0, _TIFF_TILE_PX) for edge in (tissue_start, tissue_stop)
    )
    spans = np.stack([offsets % period, starts, stops], 1) * (starts < stops)[:, None]
    return list(map(tuple, spans.tolist()))


@functools.cache
def _generate_texture(zoom: int) -> np.ndarray:
    """Returns a square of tumor and stroma at `zoom` times 20x."""
    rng = np.random.default_rng(0)
    stroma, tumor = draw_textures(rng, _TEXTURE_PX // 2)
    texture = np.vstack([np.hstack([stroma, tumor]), np.hstack([tumor[::-1], stroma[::-1]])])
    noise = cv2.GaussianBlur(rng.standard_normal(texture.shape[:2], np.float32), (3, 3), 0.5)
    texture = (texture + _NOISE_STD / noise.std() * noise[..., None]).clip(0, 255).astype(np.uint8)
    margin = (_TEXTURE_PX - _TEXTURE_PX // zoom) // 2
    center = texture[margin : _TEXTURE_PX - margin, margin : _TEXTURE_PX - margin]
    return cv2.resize(center, (_TEXTURE_PX, _TEXTURE_PX), interpolation=cv2.INTER_CUBIC)


@functools.cache
def _downsample_texture(zoom: int, downsample: int) -> np.ndarray:
    side = _TEXTURE_PX // downsample
    return cv2.resize(_generate_texture(zoom), (side, side), interpolation=cv2.INTER_AREA)


@functools.cache
def _encode_tiff_tile(format_name: str, downsample: int, y_span: _Span, x_span: _Span) -> bytes:
    (y, top, bottom), (x, left, right) = y_span, x_span
    slide_format, buffer = SLIDE_FORMATS[format_name], io.BytesIO()
    texture = _downsample_texture(slide_format.zoom, downsample)
    rgb = np.full((_TIFF_TILE_PX, _TIFF_TILE_PX, 3), _BACKGROUND_VALUE, np.uint8)
    scanlines = texture.take(range(y + top, y + bottom), 0, mode="wrap")
    rgb[top:bottom, left:right] = scanlines.take(range(x + left, x + right), 1, mode="wrap")
    Image.fromarray(rgb).save(buffer, **slide_format.pillow_options)
    return buffer.getvalue()
