"""The tile store: one Arrow IPC file per slide, with `x`, `y` and a JPEG per magnification."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec

type CoordinateSystem = Literal["level0_px", "finest_px", "unknown"]

FORMAT_VERSION = 2
SUFFIX = ".arrow"
COORDINATE_LABELS: Mapping[CoordinateSystem, str | None] = {
    "level0_px": None,
    "finest_px": "20x pixels",
    "unknown": "tile order",
}
"""The value of `metadata["coordinates"]` for each coordinate system. None means an absent key."""

_HEADER_KEY = b"dcmil"
_TILES_PER_RECORD_BATCH = 64
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StoredSlide:
    """The index of one store file. It holds no pixels and no file handle."""

    path: Path
    spec: TileSpec
    source_key: str
    """The cache key of all inputs, other than `spec`, that determined the tiles."""
    content_key: str | None = None
    """A hash of the slide's content alone, equal for copies under any name. None in format 1."""
    tile_side_level0: float
    metadata: Mapping[str, Any]
    coordinates: np.ndarray
    """(tile, 2): x and y of each top-left corner, in `coordinate_system`."""
    byte_ranges: np.ndarray
    """(magnification, tile, 2): each JPEG's offset and length in the file."""

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def slide_id(self) -> str:
        return escape_undecodable_bytes(self.path.stem)

    @property
    def coordinate_system(self) -> CoordinateSystem:
        """The unit of `coordinates`: pixels of level 0, or of the finest magnification.

        If it is `unknown`, the coordinates only encode the order of the tiles.
        """
        systems_by_label = {label: system for system, label in COORDINATE_LABELS.items()}
        return systems_by_label.get(self.metadata.get("coordinates"), "unknown")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the slide id and the file's header, unchanged by copying the store."""
        return files.compute_cache_key(self.slide_id, self.source_key, self.spec, len(self))

    def select_finest_magnifications(self, magnification_count: int) -> Self:
        """Returns the same tiles with only the `magnification_count` finest magnifications."""
        return dataclasses.replace(
            self,
            spec=dataclasses.replace(self.spec, magnifications=magnification_count),
            byte_ranges=self.byte_ranges[-magnification_count:],
        )

    def read_jpegs(self, magnification_index: int, tile_indices: np.ndarray | slice) -> list[bytes]:
        """Returns one JPEG per tile index. `magnification_index` 0 is the coarsest."""
        ranges = self.byte_ranges[magnification_index, tile_indices]
        return read_byte_ranges(self.path, ranges.tolist())

    def stream_tiles(self, magnification_indices: Sequence[int] | None = None) -> SlideTiles:
        """Returns all tiles in stored order, at `magnification_indices` (default: all)."""
        if magnification_indices is None:
            magnification_indices = range(self.spec.magnifications)
        return SlideTiles(
            slide_id=self.slide_id,
            tile_side_level0=self.tile_side_level0,
            tiles=self._read_tiles(magnification_indices),
            mpp=self.metadata.get("mpp"),
        )

    def _read_tiles(self, magnification_indices: Sequence[int]) -> Iterator[Tile]:
        for start in range(0, len(self), _TILES_PER_RECORD_BATCH):
            tile_indices = slice(start, start + _TILES_PER_RECORD_BATCH)
            columns = [self.read_jpegs(index, tile_indices) for index in magnification_indices]
            coordinates = self.coordinates[tile_indices].tolist()
            for (x, y), *images in zip(coordinates, *columns, strict=True):
                yield Tile(x, y, tuple(images))


def escape_undecodable_bytes(text: str) -> str:
    """Replaces each byte of a file name that is not UTF-8 with `%XX`, as slide ids do."""
    return _UNDECODABLE_BYTE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", text)


def write_slide(
    path: Path,
    slide: SlideTiles,
    spec: TileSpec,
    *,
    source_key: str,
    metadata: Mapping[str, Any],
    content_key: str | None = None,
    compute_final_metadata: Callable[[], Mapping[str, Any]] = dict,
) -> None:
    """Streams `slide.tiles` to `path` atomically. Metadata must be JSON-serializable.

    `compute_final_metadata` is called after the last tile, and its result extends `metadata`.
    """
    header = {
        "format_version": FORMAT_VERSION,
        "spec": dataclasses.asdict(spec),
        "source": source_key,
        "content": content_key,
        "tile_side_level0": slide.tile_side_level0,
        "about": metadata,
    }
    image_fields = [(name, pa.large_binary()) for name in spec.names]
    schema = pa.schema(
        [("x", pa.int64()), ("y", pa.int64()), *image_fields],
        metadata={_HEADER_KEY: json.dumps(header)},
    )
    with (
        files.write_file_atomically(path) as temporary_path,
        pa.OSFile(os.fsencode(temporary_path), "wb") as file,
        pa.ipc.new_file(file, schema) as writer,
    ):
        for batch in itertools.batched(slide.tiles, _TILES_PER_RECORD_BATCH):
            rows = [(tile.x, tile.y, *tile.images) for tile in batch]
            writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=schema))
        # The schema precedes the tiles, so this is the metadata of a last, empty record batch.
        if final_metadata := compute_final_metadata():
            empty_batch = pa.RecordBatch.from_pylist([], schema)
            writer.write_batch(empty_batch, {_HEADER_KEY: json.dumps(final_metadata)})


def read_byte_ranges(path: Path, ranges: Iterable[Sequence[int]]) -> list[bytes]:
    """Returns the bytes at each (offset, length).

    With a cold page cache, `pread` is faster than a memory map, whose read-ahead is wasted.
    """
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        return [os.pread(descriptor, length, offset) for offset, length in ranges]


def open_stored_slide(path: Path) -> StoredSlide:
    """Indexes one store file without reading its images."""
    try:
        with pa.memory_map(os.fsencode(path)) as memory_map:
            file_buffer = memory_map.read_buffer()
            reader = pa.ipc.open_file(file_buffer)
            header = _read_header(reader)
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has tile format {header['format_version']}, and this dcmil-jax "
                    f"reads formats up to {FORMAT_VERSION}. Upgrade dcmil-jax."
                )
            spec = TileSpec.from_json(header["spec"])
            table = reader.read_all()
            return StoredSlide(
                path=path,
                spec=spec,
                source_key=header["source"],
                content_key=header.get("content"),
                tile_side_level0=header["tile_side_level0"],
                metadata=header["about"] | _read_final_metadata(reader),
                coordinates=np.stack([table["x"].to_numpy(), table["y"].to_numpy()], axis=1),
                byte_ranges=np.stack(
                    [_compute_byte_ranges(table[name], file_buffer.address) for name in spec.names]
                ),
            )
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is corrupt or is not a tile store file ({error}). "
            "Delete it and tile that slide again."
        ) from error


def _read_header(reader: pa.ipc.RecordBatchFileReader) -> dict[str, Any]:
    return json.loads((reader.schema.metadata or {})[_HEADER_KEY])


def _read_final_metadata(reader: pa.ipc.RecordBatchFileReader) -> dict[str, Any]:
    if not reader.num_record_batches:
        return {}
    _, metadata = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    return json.loads(metadata[_HEADER_KEY]) if metadata else {}


def _compute_byte_ranges(column: pa.ChunkedArray, file_address: int) -> np.ndarray:
    """Returns (tile, 2): the file offset and length of each value of a memory-mapped column."""
    ranges = [np.empty((0, 2), np.int64)]
    for chunk in filter(len, column.chunks):
        _, offset_buffer, data_buffer = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(chunk) + 1)
        file_offsets = offsets[:-1] + (data_buffer.address - file_address)
        ranges.append(np.stack([file_offsets, np.diff(offsets)], axis=1))
    return np.concatenate(ranges)


def is_cached(path: Path, spec: TileSpec, source_key: str) -> bool:
    """Returns whether `path` is a valid store file with this `spec` and `source_key`."""
    try:
        slide = open_stored_slide(path)
    except (InputError, FileNotFoundError):
        return False
    return (slide.spec, slide.source_key) == (spec, source_key)


def has_region_tiles(directory: Path) -> bool:
    """Returns whether any store file in the `tiles/` directory was tiled with `--regions`.

    Format 1 does not record that. For such files, the settings that `tile` or `run` wrote beside
    `directory` decide.
    """
    values = set()
    for path in directory.glob(f"[!.]*{SUFFIX}"):
        with (
            contextlib.suppress(pa.ArrowException, OSError, KeyError, ValueError),
            pa.memory_map(os.fsencode(path)) as memory_map,
        ):
            values.add(_read_header(pa.ipc.open_file(memory_map))["spec"].get("uses_regions"))
    if None in values:
        for path in directory.parent.glob("*config.json"):
            with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
                config = json.loads(path.read_bytes())
                values.add(
                    config["command"] in ("tile", "run") and bool(config["settings"]["regions"])
                )
    return True in values


def open_store(path: Path) -> list[StoredSlide]:
    """Returns the slides, sorted by id, of a store file, a `tiles/` directory or its parent."""
    directory = path / "tiles" if (path / "tiles").is_dir() else path
    slide_paths = [path] if path.is_file() else list(directory.glob(f"[!.]*{SUFFIX}"))
    if not slide_paths:
        raise InputError(f"--tiles: {path} contains no {SUFFIX} files. `dcmil tile` writes them.")
    slides = sorted(map(open_stored_slide, slide_paths), key=lambda slide: slide.slide_id)
    if mismatched := [slide for slide in slides if slide.spec != slides[0].spec]:
        raise InputError(
            f"{len(mismatched)} of {len(slides)} files in {directory} were tiled with other "
            f"settings than {slides[0].path.name} (first: {mismatched[0].path.name}). Tile all "
            "slides with one command, or move those files out."
        )
    return slides
