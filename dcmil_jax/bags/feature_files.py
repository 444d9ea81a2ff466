"""Finds, validates, reads and writes feature files. Each file holds one slide."""

import collections
import dataclasses
import functools
import glob
import hashlib
import json
import math
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from dcmil_jax.bags import formats
from dcmil_jax.bags.formats import FeatureCoordinates
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.runtime.files import write_file_atomically
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.threads import map_in_threads
from dcmil_jax.tiles.store import escape_undecodable_bytes

_METADATA_ATTRIBUTE = "dcmil"
_COORDINATE_TAGS = (*formats.COORDINATE_NAMES, "patches")
"""A coordinate file has one at the end of its stem, or as the name of its directory."""
_FEATURE_TAG_PATTERN = re.compile(rf"(?<=.)\.({'|'.join(formats.FEATURE_NAMES)})(\.\d+)?$")
_TEXT_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_HASH_BATCH_SIZE = 256
_MIN_PROGRESS_VALUE_COUNT = 2**28
MAX_READER_THREADS = 8  # Each thread holds whole files in memory.
_ORIGIN_LABELS = {"tile_size_px": "tile size", "tile_size_um": "tile size"}


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The encoder that computed some features, and whose outcomes it was fitted to."""

    encoder_fingerprint: str | None = None
    outcome_exposure: Literal["none", "known", "unknown"] = "none"
    """Fitted to no outcomes, to those of `fold`, or to those of unrecorded patients."""
    fold: Fold | None = None


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    """The header of a feature file. `read` loads the features."""

    path: Path
    instance_count: int
    feature_dim: int
    dtype: np.dtype
    """The dtype that `read` returns: float16 or float32."""
    provenance: Provenance
    source_key: str | None
    """The cache key of the input that was encoded, if `write_features` wrote the file."""
    ignored_column_count: int = 0
    """Stored columns after the first `feature_dim`, which `read` drops."""
    origin: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    """Those of `extractor`, `magnification`, `tile_size_px` and `tile_size_um` that it records."""
    recorded_tile_count: int | None = None

    @property
    def tile_count(self) -> int:
        """The tiles behind the instances. It exceeds their count if an encoder pooled them."""
        return self.recorded_tile_count or self.instance_count

    @property
    def slide_id(self) -> str:
        return _parse_slide_id(self.path)

    def read(self) -> np.ndarray:
        """Returns the (instance, feature) array. NaN or infinite values raise InputError."""
        if not self.instance_count:
            return np.zeros((0, self.feature_dim), self.dtype)
        stored_shape = (self.instance_count, self.feature_dim + self.ignored_column_count)
        with formats.open_arrays(self.path) as arrays, np.errstate(over="ignore"):
            stored_array = formats.get_feature_array(arrays, self.path)
            if _get_matrix_shape(stored_array, self.path) != stored_shape:
                raise InputError(f"{self.path} changed while it was in use. Rerun the command.")
            features = stored_array[...].reshape(stored_shape)[:, : self.feature_dim]
            is_memory_mapped = isinstance(stored_array, np.ndarray)
            features = np.array(features, self.dtype, order="C", copy=is_memory_mapped or None)
        if not _is_finite(features):
            invalid_indices = np.flatnonzero(~np.isfinite(features).all(axis=1))
            raise InputError(
                f"{self.path} has NaN or infinite values in {len(invalid_indices)} of "
                f"{self.instance_count} rows (first: row {invalid_indices[0]}). "
                "Encode that slide again, or remove the file."
            )
        return features

    def read_coordinates(self) -> FeatureCoordinates | None:
        """Returns the coordinates of each instance's tile, from this file or a coordinate file.

        Returns None if there are none. Slide-level features raise SlideError, and so does a
        coordinate file that does not match.
        """
        with formats.open_arrays(self.path) as arrays:
            if (array := formats.get_coordinate_array(arrays)) is not None:
                return formats.read_coordinates(arrays, array, self.instance_count, self.path)
        for path in _find_coordinate_files(self.path):
            try:
                with formats.open_arrays(path) as arrays:
                    array = formats.get_standalone_coordinates(arrays, accept_unnamed=True)
                    if array is not None:
                        return formats.read_coordinates(arrays, array, self.instance_count, path)
            except InputError as error:
                raise SlideError(escape_undecodable_bytes(str(error))) from None
        return None


def find_feature_files(path: Path) -> dict[str, Path]:
    """Maps slide ids to feature files. `path` is one file, or a directory to search recursively."""
    candidates = [path]
    if path.is_dir():
        # Unlike Path.rglob, glob.glob follows symlinks to directories and skips hidden names.
        candidates = [path / name for name in glob.glob("**", root_dir=path, recursive=True)]  # noqa: PTH207
    candidates = sorted(candidate for candidate in candidates if not candidate.is_dir())
    file_paths = [file for file in candidates if file.suffix.lower() in formats.SUFFIXES]
    if not file_paths:
        message = f"--features: there is no {', '.join(formats.SUFFIXES)} file at {path}."
        if tables := [file for file in candidates if file.name.lower().endswith(_TEXT_SUFFIXES)]:
            message += (
                f" It has {len(tables)} CSV or TSV files (first: {tables[0].name}), whose "
                "feature columns cannot be distinguished from indices. Convert each, as in "
                "numpy.save('SLIDE.npy', pandas.read_csv('SLIDE.csv')[feature_columns].to_numpy())."
            )
        raise InputError(message)

    paths_by_slide = collections.defaultdict(list)
    for file_path in file_paths:
        if not _is_coordinate_file(file_path):
            paths_by_slide[_parse_slide_id(file_path)].append(file_path)
    if not paths_by_slide:
        raise InputError(
            f"--features: the {len(file_paths)} files at {path} hold tile coordinates but no "
            f"features (first: {file_paths[0].name}). Run the feature extraction step, and set "
            "--features to its output directory."
        )
    duplicates = [
        paths for paths in paths_by_slide.values() if len(paths) > 1 and not _is_clam_pair(paths)
    ]
    if duplicates:
        raise InputError(
            f"--features: {len(duplicates)} of {len(paths_by_slide)} slides have several files "
            f"(first: {duplicates[0][0]} and {duplicates[0][1]}). "
            "Pass a directory with one file per slide."
        )
    # Of a CLAM pair, only the HDF5 file has coordinates.
    return {
        slide_id: max(paths, key=_is_hdf5) for slide_id, paths in sorted(paths_by_slide.items())
    }


def open_feature_file(path: Path) -> FeatureFile:
    """Reads the header of the file at `path`."""
    with formats.open_arrays(path) as arrays:
        stored_array = formats.get_feature_array(arrays, path)
        instance_count, feature_dim = _get_matrix_shape(stored_array, path)
        is_float16 = stored_array.dtype.kind == "f" and stored_array.dtype.itemsize == 2
        metadata = json.loads(formats.get_attributes(arrays).get(_METADATA_ATTRIBUTE) or "{}")
        origin = formats.read_origin(arrays, stored_array)
    return FeatureFile(
        path=path,
        instance_count=instance_count,
        feature_dim=feature_dim,
        dtype=np.dtype("float16" if is_float16 else "float32"),
        provenance=_parse_provenance(metadata),
        source_key=metadata.get("source"),
        origin=origin,
        recorded_tile_count=metadata.get("tiles"),
    )


def open_feature_files(
    paths: Mapping[str, Path],
    thread_count: int,
    convert: Callable[[FeatureFile], FeatureFile] | None = None,
) -> dict[str, FeatureFile]:
    """Reads the headers, applies `convert` to each, and checks that their `feature_dim` is equal.

    A file with no instances takes the `feature_dim` and `dtype` of the others.
    """
    headers = map_in_threads(open_feature_file, paths.values(), thread_count)
    files = dict(zip(paths, map(convert, headers) if convert else headers, strict=True))
    nonempty_files = [file for file in files.values() if file.instance_count]
    if not nonempty_files:
        return files
    feature_dim = statistics.mode(file.feature_dim for file in nonempty_files)
    if mismatched_files := [file for file in nonempty_files if file.feature_dim != feature_dim]:
        mismatched_dims = sorted({file.feature_dim for file in mismatched_files})
        raise InputError(
            f"{len(mismatched_files)} of {len(nonempty_files)} feature files have "
            f"{' or '.join(map(str, mismatched_dims))} columns, and the rest {feature_dim} "
            f"(first: {mismatched_files[0].path}). "
            "Encode all slides with one model, or move those files out."
        )
    dtype = np.result_type(*{file.dtype for file in nonempty_files})
    for slide_id, file in files.items():
        if not file.instance_count:
            files[slide_id] = dataclasses.replace(file, feature_dim=feature_dim, dtype=dtype)
    return files


def merge_origins(files: Iterable[FeatureFile]) -> dict[str, str]:
    """Returns the union of the files' origins. Two values for one key raise InputError."""
    paths_by_key: dict[str, dict[str, list[Path]]] = collections.defaultdict(dict)
    for file in files:
        for key, value in file.origin.items() if file.instance_count else ():
            paths_by_key[key].setdefault(value, []).append(file.path)
    for key, paths_by_value in paths_by_key.items():
        if len(paths_by_value) > 1:
            groups = ", ".join(
                f"{value} in {len(paths)} (first: {paths[0]})"
                for value, paths in paths_by_value.items()
            )
            raise InputError(
                f"The feature files differ in {_ORIGIN_LABELS.get(key, key)}: {groups}. "
                "Encode all slides with one extractor and one tiling, or move those files out."
            )
    return {key: next(iter(paths_by_value)) for key, paths_by_value in paths_by_key.items()}


def validate_origin(expected: Mapping[str, str], actual: Mapping[str, str]) -> None:
    """Raises InputError if a key of both `expected` (the model's) and `actual` has two values."""
    if keys := [key for key, value in expected.items() if actual.get(key, value) != value]:
        expected_text, actual_text = (
            " and ".join(f"{_ORIGIN_LABELS.get(key, key)} {origin[key]}" for key in keys)
            for origin in (expected, actual)
        )
        raise InputError(
            f"--features: the files record {actual_text}, but the model was trained with "
            f"{expected_text}. Encode the slides as for training."
        )


def map_with_progress[Result](
    function: Callable[[FeatureFile], Result],
    files: Collection[FeatureFile],
    thread_count: int,
    purpose: str,
) -> Iterator[Result]:
    """Maps a `function` that reads a whole file. Enough data to take seconds gets a bar."""
    results = map_in_threads(function, files, min(thread_count, MAX_READER_THREADS))
    if sum(file.instance_count * file.feature_dim for file in files) < _MIN_PROGRESS_VALUE_COUNT:
        yield from results
        return
    with create_progress_bar(f"Reading features: {purpose}", len(files), "file") as progress:
        for result in results:
            progress.update()
            yield result


def compute_content_key(file: FeatureFile) -> str:
    """Returns 32 hex digits that hash the shape and all values of `file.read()`, as float32."""
    features = file.read()
    hasher = hashlib.sha256(str(features.shape).encode())
    for start in range(0, len(features), _HASH_BATCH_SIZE):
        hasher.update(features[start : start + _HASH_BATCH_SIZE].astype("<f4", copy=False).data)
    return hasher.hexdigest()[:32]


def write_features(
    path: Path,
    features: np.ndarray,
    provenance: Provenance,
    source_key: str | None,
    coordinates: FeatureCoordinates | None = None,
    tile_count: int | None = None,
) -> None:
    """Writes an HDF5 file atomically, with `provenance` and `source_key` as a JSON attribute."""
    metadata = {
        "encoder": provenance.encoder_fingerprint,
        "source": source_key,
        "tiles": tile_count,
        "fixed": provenance.outcome_exposure == "none",
        "splits": dataclasses.asdict(provenance.fold) if provenance.fold else None,
    }
    with (
        write_file_atomically(path) as temporary_path,
        h5py.File(temporary_path, "w", locking=False) as file,
    ):
        file["features"] = features
        file.attrs[_METADATA_ATTRIBUTE] = json.dumps(metadata)
        if coordinates:
            formats.write_coordinates(file, coordinates)


def _parse_provenance(metadata: Mapping[str, Any]) -> Provenance:
    fingerprint = metadata.get("encoder")
    if not metadata or metadata.get("fixed"):
        return Provenance(fingerprint, "none")
    if metadata.get("splits"):
        return Provenance(fingerprint, "known", _parse_fold(json.dumps(metadata["splits"])))
    return Provenance(fingerprint, "unknown")


@functools.lru_cache
def _parse_fold(fold_json: str) -> Fold:
    """Cached, so that all files of a fold share one copy of its patient ids in memory."""
    return Fold.from_json(json.loads(fold_json))


def _get_matrix_shape(stored_array: Any, path: Path) -> tuple[int, int]:
    """Returns (instance_count, feature_dim) for a matrix, a vector or a batch of one matrix."""
    shape = stored_array.shape
    if shape is None or not math.prod(shape):  # An empty HDF5 dataset may have no shape.
        return 0, shape[-1] if shape else 0
    match shape:
        case (feature_dim,):
            return 1, feature_dim
        case (instance_count, feature_dim) | (1, instance_count, feature_dim):
            return instance_count, feature_dim
    raise InputError(f"{path} has shape {shape}. Expected (instance_count, feature_dim).")


def _is_finite(features: np.ndarray) -> bool:
    if features.dtype == np.float16:
        # NumPy's float16 arithmetic is slow, so compare bit patterns with those of +inf and -inf.
        return bool(
            features.view(np.int16).max() < 0x7C00 and features.view(np.uint16).max() < 0xFC00
        )
    return bool(np.isfinite(features.min()) and np.isfinite(features.max()))


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in formats.HDF5_SUFFIXES


def _remove_feature_tag(path: Path) -> str:
    """Returns `slide` for `slide.npy`, `slide.features.npy` and `slide.features.0.npy`."""
    return _FEATURE_TAG_PATTERN.sub("", path.stem)


def _parse_slide_id(path: Path) -> str:
    return escape_undecodable_bytes(_remove_feature_tag(path))


def _is_coordinate_file(path: Path) -> bool:
    is_tagged = (
        re.split("[._]", path.stem)[-1] in _COORDINATE_TAGS or path.parent.name in _COORDINATE_TAGS
    )
    if not is_tagged and path.suffix.lower() in (".npy", ".pt"):
        return False
    try:
        with formats.open_arrays(path) as arrays:
            return formats.get_standalone_coordinates(arrays, accept_unnamed=is_tagged) is not None
    except InputError:  # `open_feature_file` reports it, if the study needs that slide.
        return False


def _find_coordinate_files(feature_path: Path) -> Iterator[Path]:
    """Yields the slide's tagged files in the same directory, then in a child or a sibling."""
    stem, directory = _remove_feature_tag(feature_path), feature_path.absolute().parent
    tagged_stems = [f"{stem}{separator}{tag}" for tag in _COORDINATE_TAGS for separator in "._"]
    stems_by_directory = {directory: tagged_stems}
    for parent in (directory, directory.parent):
        for tag in _COORDINATE_TAGS:
            if (parent / tag).is_dir():
                stems_by_directory.setdefault(parent / tag, [stem, *tagged_stems])
    for candidate_directory, stems in stems_by_directory.items():
        for name in (candidate + suffix for candidate in stems for suffix in formats.SUFFIXES):
            if (candidate_directory / name).is_file():
                yield candidate_directory / name


def _is_clam_pair(paths: Sequence[Path]) -> bool:
    """Whether `paths` are an .h5 and a .pt file in one directory, or in h5_files/ and pt_files/."""
    directories_by_suffix = {path.suffix.lower(): path.parent for path in paths}
    if len(paths) != 2 or directories_by_suffix.keys() != {".h5", ".pt"}:
        return False
    h5_directory = directories_by_suffix[".h5"]
    sibling_directory = h5_directory.parent / h5_directory.name.replace("h5", "pt")
    return directories_by_suffix[".pt"] in (h5_directory, sibling_directory)
