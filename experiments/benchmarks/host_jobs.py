"""Jobs that need no device: tiling with dcmil-jax and with DeepZoom, decoding, and `--help`."""

import functools
import itertools
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

import dcmil_jax
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.slides.discovery import find_slides
from dcmil_jax.tiles.decoding import decode_batches
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.tiles.store import open_store
from experiments.benchmarks.timing import Measurements, measure_marginal_rate, measure_repeated_rate
from experiments.benchmarks.workloads import Sizes

_MASK_PX_PER_TILE = 16
_BATCHES_PER_CALL = 10
"""More than the decoders prefetch."""


def _tile_slides(sizes: Sizes, slides: Path) -> int:
    with tempfile.TemporaryDirectory() as directory:
        result = dcmil_jax.tile(slides=slides, out=directory, tile_px=sizes.tile_px)
    return int(result.slides["tiles"].sum())


def measure_tiling(sizes: Sizes, small_slides: Path, large_slides: Path) -> Measurements:
    tile_slides = functools.partial(_tile_slides, sizes)
    return measure_marginal_rate(tile_slides, small_slides, large_slides, sizes.duration_seconds)


def measure_single_tiling(sizes: Sizes, slides: Path) -> Measurements:
    start_time = time.perf_counter()
    tile_count = _tile_slides(sizes, slides)
    return {"note": f"{tile_count:,} tiles took {time.perf_counter() - start_time:.0f} s"}


def measure_deepzoom_tiling(sizes: Sizes, small_slides: Path, large_slides: Path) -> Measurements:
    def tile_slides(slides: Path) -> int:
        with tempfile.TemporaryDirectory() as directory:
            paths = find_slides(slides).values()
            return sum(tile_with_deepzoom(path, Path(directory), sizes.tile_spec) for path in paths)

    return measure_marginal_rate(tile_slides, small_slides, large_slides, sizes.duration_seconds)


def tile_with_deepzoom(path: Path, output_directory: Path, spec: TileSpec) -> int:
    """Tiles as published, into `<magnification>/<slide>/<n>.jpg`, and returns the tile count.

    DeepZoom only halves, so the resolution is the nearest to `spec.mpp` that halving gives.
    """
    import openslide
    from openslide.deepzoom import DeepZoomGenerator

    with openslide.OpenSlide(path) as slide:
        mpp = float(slide.properties[openslide.PROPERTY_NAME_MPP_X])
        halving_count = max(0, round(math.log2(spec.mpp / mpp)))
        cells = _find_tissue_cells(slide, spec.tile_px << halving_count, spec.min_tissue).tolist()
        magnifications = []
        for name, size_px in zip(spec.names, spec.sizes_px, strict=True):
            generator = DeepZoomGenerator(slide, size_px, overlap=0)
            level = generator.level_count - halving_count - (spec.tile_px // size_px).bit_length()
            directory = output_directory / name / path.stem
            directory.mkdir(parents=True)
            magnifications.append((generator, level, directory))
        for tile_number, (row, column) in enumerate(cells, 1):
            for generator, level, directory in magnifications:
                tile = generator.get_tile(level, (column, row))
                tile.save(directory / f"{tile_number}.jpg", quality=spec.jpeg_quality)
    return len(cells)


def _find_tissue_cells(slide: Any, side_level0: int, min_tissue: float) -> np.ndarray:
    """Returns the row and column of each grid cell in which Otsu's method finds enough tissue."""
    column_count, row_count = (length // side_level0 for length in slide.dimensions)
    width, height = (length * _MASK_PX_PER_TILE // side_level0 for length in slide.dimensions)
    thumbnail = cv2.resize(np.asarray(slide.get_thumbnail((width, height))), (width, height))
    saturation = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2HSV)[..., 1]
    mask = cv2.threshold(saturation, 0, 1, cv2.THRESH_OTSU)[1]
    mask = mask[: row_count * _MASK_PX_PER_TILE, : column_count * _MASK_PX_PER_TILE]
    tissue_fractions = mask.reshape(row_count, -1, column_count, _MASK_PX_PER_TILE).mean((1, 3))
    return np.argwhere(tissue_fractions >= min_tissue)


def measure_decoding(
    sizes: Sizes, store: Path, magnification_index: int, decoder: Literal["tfdata", "threads"]
) -> Measurements:
    slide = open_store(store)[0]
    jpegs = slide.read_jpegs(magnification_index, np.arange(sizes.decode_batch_size) % len(slide))
    size_px = slide.spec.sizes_px[magnification_index]
    batches = decode_batches(itertools.repeat([jpegs]), [size_px], RuntimeConfig(feed=decoder))

    def consume_batches() -> None:
        for _ in range(_BATCHES_PER_CALL):
            next(batches)

    tile_count = _BATCHES_PER_CALL * len(jpegs)
    rate = measure_repeated_rate(consume_batches, tile_count, sizes.duration_seconds)
    return {"rate": rate, "feed": decoder}


def measure_help(sizes: Sizes) -> Measurements:
    command = [sys.executable, "-m", "dcmil_jax", "--help"]
    run_command = functools.partial(subprocess.run, command, check=True, capture_output=True)
    rate = measure_repeated_rate(run_command, 1, sizes.duration_seconds)
    return {"seconds": 1 / rate, "host_gb": None}
