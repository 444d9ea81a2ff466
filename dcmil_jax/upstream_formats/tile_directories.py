"""Copies the DC-MIL authors' tile directories, byte for byte, into a tile store.

Their layout is `5x/<slide>/<n>.jpg`, likewise `10x` and `20x`, and `location/<slide>.mat`. It does
not record a slide's level-0 scale, so `x` and `y` are pixels at 20x.
"""

import dataclasses
import hashlib
import io
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.threads import map_in_threads
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import UNKNOWN_HISTOGRAM, SlideTiles, Tile, TileSpec

# The authors record neither their mask nor any regions. These are the values of a format 1 spec.
UPSTREAM_TILE_SPEC = TileSpec(
    mpp=0.5,
    tile_px=512,
    magnifications=3,
    min_tissue=0.3,
    histogram=UNKNOWN_HISTOGRAM,
    tissue_mask_version=1,
    uses_regions=None,
)
_MAX_HASHED_TILES = 64
_TILE_FILE_NAME = re.compile(r"(\d+)\.jpe?g", re.IGNORECASE)
_JPEG_END_OF_IMAGE = b"\xff\xd9"


@dataclasses.dataclass(frozen=True)
class _SourceDirectories:
    magnification_directories: list[Path]
    """Coarsest first."""
    location_directory: Path


def is_upstream_tile_directory(path: Path) -> bool:
    """Returns whether `path` has a subdirectory named after a magnification, and no store file."""
    has_magnification = bool(_index_subdirectories(path).keys() & UPSTREAM_TILE_SPEC.names)
    return has_magnification and not any(path.glob(f"*{store.SUFFIX}"))


def convert_tile_directories(
    path: Path, store_directory: Path, thread_count: int
) -> tuple[list[str], list[store.StoredSlide]]:
    """Synchronizes the store in `store_directory` with the tiles in `path`, which is not modified.

    Returns the ids of all slides, and the stored slides, which exclude those without tiles.
    """
    source = _find_source_directories(path)
    directory_names_by_id = {
        store.escape_undecodable_bytes(slide_directory.name): slide_directory.name
        for directory in source.magnification_directories
        for slide_directory in _list_subdirectories(directory)
    }
    slide_ids = sorted(directory_names_by_id)
    store_paths = {
        slide_id: store_directory / f"{slide_id}{store.SUFFIX}" for slide_id in slide_ids
    }

    def try_convert_slide(slide_id: str) -> str | None:
        """Returns the error message if the slide is invalid."""
        try:
            _convert_slide(source, directory_names_by_id[slide_id], store_paths[slide_id])
        except InputError as error:
            return str(error)
        return None

    local_slide_ids = distributed.get_process_shard(slide_ids)
    local_errors = []
    with create_progress_bar("Converting tiles", len(local_slide_ids), "slide") as progress_bar:
        for error_message in map_in_threads(try_convert_slide, local_slide_ids, thread_count):
            if error_message:
                local_errors.append(error_message)
            progress_bar.update()
    errors_by_process = distributed.all_gather_json(local_errors)
    if error_messages := [message for messages in errors_by_process for message in messages]:
        raise InputError(
            f"--tiles: {len(error_messages)} of {len(slide_ids)} slides in {path} are invalid. "
            f"First: {error_messages[0]}"
        )
    for stale_path in set(store_directory.glob(f"*{store.SUFFIX}")) - set(store_paths.values()):
        stale_path.unlink(missing_ok=True)
    existing_paths = [store_path for store_path in store_paths.values() if store_path.exists()]
    if not existing_paths:
        raise InputError(f"--tiles: {path} contains no tiles named like 20x/<slide>/1.jpg.")
    return slide_ids, [store.open_stored_slide(store_path) for store_path in existing_paths]


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.is_dir() and not path.name.startswith(".")]


def _index_subdirectories(directory: Path) -> dict[str, Path]:
    """Returns the subdirectories by lowercase name: the authors write both `5x` and `10X`."""
    if not directory.is_dir():
        return {}
    return {path.name.lower(): path for path in _list_subdirectories(directory)}


def _find_source_directories(path: Path) -> _SourceDirectories:
    subdirectories, names = _index_subdirectories(path), UPSTREAM_TILE_SPEC.names
    if missing_names := [name for name in names if name not in subdirectories]:
        raise InputError(
            f"--tiles: {path} has no {' or '.join(missing_names)} directory. The authors' layout "
            f"has the subdirectories {', '.join(names)}, each with <slide>/<n>.jpg."
        )
    return _SourceDirectories(
        [subdirectories[name] for name in names], subdirectories.get("location", path / "location")
    )


def _convert_slide(source: _SourceDirectories, directory_name: str, store_path: Path) -> None:
    spec = UPSTREAM_TILE_SPEC
    paths_by_tile = _group_tile_files(
        [directory / directory_name for directory in source.magnification_directories]
    )
    if not paths_by_tile:
        store_path.unlink(missing_ok=True)
        return
    location_path = source.location_directory / f"{directory_name}.mat"
    if has_locations := location_path.is_file():
        cells_by_tile = _read_grid_cells(location_path, paths_by_tile)
    else:  # One row preserves the order of the tiles, and so their grouping into instances.
        cells_by_tile = {tile_id: (0, tile_id - 1) for tile_id in paths_by_tile}
    content_key = _compute_content_key(list(paths_by_tile.values()))
    cells = [cells_by_tile[tile_id] for tile_id in paths_by_tile]
    source_key = files.compute_cache_key(content_key, has_locations, cells)
    if store.is_cached(store_path, spec, source_key):
        return

    def read_tiles() -> Iterator[Tile]:
        for tile_id, paths in paths_by_tile.items():
            row, column = cells_by_tile[tile_id]
            images = tuple(map(_read_jpeg, paths, spec.sizes_px))
            yield Tile(column * spec.tile_px, row * spec.tile_px, images)

    metadata = {"coordinates": store.COORDINATE_LABELS["finest_px" if has_locations else "unknown"]}
    slide = SlideTiles(slide_id=store_path.stem, tile_side_level0=spec.tile_px, tiles=read_tiles())
    store.write_slide(
        store_path, slide, spec, source_key=source_key, content_key=content_key, metadata=metadata
    )


def count_tiles(path: Path) -> dict[str, int]:
    """Returns the tile count of each slide that has tiles, from the file names alone."""
    directories = _list_subdirectories(_find_source_directories(path).magnification_directories[0])
    counts = {store.escape_undecodable_bytes(d.name): len(_list_tile_files(d)) for d in directories}
    return {slide_id: count for slide_id, count in sorted(counts.items()) if count}


def _compute_content_key(tile_paths: list[list[Path]]) -> str:
    """Hashes the length of every JPEG, and the bytes of up to 64 evenly spaced tiles."""
    digest = hashlib.sha256()
    for paths in tile_paths[:: math.ceil(len(tile_paths) / _MAX_HASHED_TILES)]:
        for path in paths:
            digest.update(path.read_bytes())
    lengths = [path.stat().st_size for paths in tile_paths for path in paths]
    return files.compute_cache_key(lengths, digest.hexdigest())


def _group_tile_files(directories: list[Path]) -> dict[int, list[Path]]:
    """Returns each tile's file in each of `directories`, by ascending tile id."""
    listings = [_list_tile_files(directory) for directory in directories]
    tile_ids = sorted({tile_id for listing in listings for tile_id in listing})
    for directory, listing in zip(directories, listings, strict=True):
        if missing_ids := [tile_id for tile_id in tile_ids if tile_id not in listing]:
            raise InputError(
                f"{directory} lacks {len(missing_ids)} of the slide's {len(tile_ids)} tiles "
                f"(first: {missing_ids[0]}.jpg). Restore them, or remove them at every "
                "magnification."
            )
    return {tile_id: [listing[tile_id] for listing in listings] for tile_id in tile_ids}


def _list_tile_files(directory: Path) -> dict[int, Path]:
    """Returns the JPEG files by tile id, which is the integer in the file name."""
    paths_by_tile: dict[int, Path] = {}
    for path in directory.iterdir() if directory.is_dir() else ():
        if match := _TILE_FILE_NAME.fullmatch(path.name):
            if (tile_id := int(match[1])) in paths_by_tile:
                raise InputError(
                    f"{paths_by_tile[tile_id]} and {path.name} are both tile {tile_id}. Remove one."
                )
            paths_by_tile[tile_id] = path
    return paths_by_tile


def _read_grid_cells(path: Path, tile_ids: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Returns each tile's (row, column). Ids count the nonzero cells in row-major order from 1."""
    from scipy.io import matlab

    remedy = "Restore the file, or remove it to convert the slide without coordinates."
    try:
        row_indices, column_indices = np.nonzero(matlab.loadmat(path)["location"])
    except (matlab.MatReadError, zlib.error, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} has no matrix named `location` ({error}). {remedy}") from error
    except NotImplementedError as error:
        raise InputError(f"{path} is a MATLAB 7.3 file. Save it with -v7.") from error
    cells = zip(row_indices.tolist(), column_indices.tolist(), strict=True)
    cells_by_tile = dict(enumerate(cells, 1))
    if unknown_ids := [tile_id for tile_id in tile_ids if tile_id not in cells_by_tile]:
        raise InputError(
            f"{path} locates tiles 1 to {len(cells_by_tile)}, but there is a "
            f"{unknown_ids[0]}.jpg. {remedy}"
        )
    return cells_by_tile


def _read_jpeg(path: Path, size_px: int) -> bytes:
    """Returns the file's bytes, after checking its header and end marker without decoding it."""
    jpeg = path.read_bytes()
    try:
        width, height = Image.open(io.BytesIO(jpeg), formats=["JPEG"]).size
        is_complete = jpeg.rfind(_JPEG_END_OF_IMAGE) > 0
    except (OSError, Image.DecompressionBombError):
        is_complete = False
    remedy = "Replace that tile, or remove it at every magnification."
    if not is_complete:
        raise InputError(f"{path} is truncated or is not a JPEG. {remedy}")
    if (width, height) != (size_px, size_px):
        raise InputError(f"{path} is {width} x {height} px, not {size_px} x {size_px}. {remedy}")
    return jpeg
