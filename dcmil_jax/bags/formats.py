"""The containers of feature files, and the names that CLAM, TRIDENT and STAMP use in them."""

import contextlib
import dataclasses
import functools
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
import safetensors

from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.runtime.torch_files import load_torch_file

HDF5_SUFFIXES = (".h5", ".hdf5")
SUFFIXES = (*HDF5_SUFFIXES, ".pt", ".npy", ".npz", ".safetensors")
COORDINATE_NAMES = ("coords", "coordinates", "position", "positions")
FEATURE_NAMES = ("features", "feats")
_COORDINATE_DIMS = (2, 4)  # (x, y), or the box (left, top, right, bottom).
_READ_ERRORS = (
    *(OSError, ValueError, EOFError),
    *(zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
)
_STAMP_V1_TILE_PX = 224
_STAMP_V1_TILE_UM = 256.0
# STAMP 1 prefixes the extractor with its own version, and STAMP 2 appends a hash of its own code.
_STAMP_VERSION_PATTERN = re.compile(r"^stamp-extract-\d+_[\d-]+_|-[0-9a-f]{8}$")


@dataclasses.dataclass(frozen=True)
class FeatureCoordinates:
    xy: np.ndarray
    """(instance, 2): the top-left corner of each instance's tile."""
    unit: Literal["level0_px", "um"]
    tile_side: float | None
    """In `unit`, or None if the file does not record it."""
    tile_side_px: int | None = None
    """Written for STAMP, and not read back."""


@dataclasses.dataclass(frozen=True)
class _LazyArray:
    """An array in an archive. Like an HDF5 dataset, it is read when it is indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.read()[index]


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yields the file's arrays by name, without reading them. A bare array is named `features`."""
    suffix = path.suffix.lower()
    try:
        if suffix in HDF5_SUFFIXES:
            with h5py.File(path, "r", locking=False) as file:
                yield file
        elif suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                yield {name.removesuffix(".npy"): _open_npz_array(archive, name) for name in names}
        elif suffix == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                yield {name: _open_safetensor(file, name) for name in file.offset_keys()}
        else:
            content = _load_pt_file(path) if suffix == ".pt" else np.load(path, mmap_mode="r")
            yield content if isinstance(content, Mapping) else {"features": content}
    except _READ_ERRORS as error:
        raise InputError(
            f"{path} cannot be read ({error}). Save it as a numeric array, or remove the file."
        ) from None


def _load_pt_file(path: Path) -> Any:
    """PyTorch cannot memory-map a path that is not UTF-8, so that is opened through a symlink."""
    if str(path).isprintable():
        return load_torch_file(path)
    with tempfile.TemporaryDirectory() as directory:
        link_path = Path(directory, "features.pt")
        link_path.symlink_to(path.absolute())
        try:
            return load_torch_file(link_path)
        except InputError as error:
            raise InputError(str(error).replace(str(link_path), str(path))) from None


def _open_npz_array(archive: zipfile.ZipFile, name: str) -> _LazyArray:
    def read_array() -> np.ndarray:
        with archive.open(name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with archive.open(name) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return _LazyArray(shape, dtype, read_array)


def _open_safetensor(file: Any, name: str) -> _LazyArray:
    header = file.get_slice(name)
    dtype_code = header.get_dtype()
    if dtype_code == "BF16":
        import jax.numpy  # noqa: F401 - Registers bfloat16 with NumPy.
    dtype: np.dtype
    if dtype_code in ("F16", "F32", "F64", "BF16"):
        dtype = np.dtype("float16" if dtype_code == "F16" else "float32")
    else:
        dtype = np.dtype(object if dtype_code.startswith(("F", "C")) else "int64")
    return _LazyArray(tuple(header.get_shape()), dtype, functools.partial(file.get_tensor, name))


def _list_arrays(group: Mapping[str, Any], depth: int = 4) -> dict[str, Any]:
    """Flattens nested groups or dictionaries to `group/name` keys. `depth` ends cyclic links."""
    arrays = {}
    for name, node in group.items():
        if not isinstance(node, Mapping):
            arrays[str(name)] = node
        elif depth:
            children = _list_arrays(node, depth - 1)
            arrays |= {f"{name}/{child_name}": child for child_name, child in children.items()}
    return arrays


def _select_by_name(arrays: Mapping[str, Any], names: tuple[str, ...]) -> list[str]:
    """Returns the keys with a component in `names`. A top-level array excludes nested ones."""
    top_level_keys = [name for name in names if name in arrays]
    return top_level_keys[:1] or [key for key in arrays if set(key.split("/")) & set(names)]


def _is_numeric_array(node: Any, kinds: str = "fiub") -> bool:
    return isinstance(node, np.ndarray | h5py.Dataset | _LazyArray) and node.dtype.kind in kinds


def _find_feature_keys(arrays: Mapping[str, Any]) -> list[str]:
    """Returns the arrays that are named as features, or else all wide floating-point matrices."""
    coordinate_keys = _select_by_name(arrays, COORDINATE_NAMES)
    candidates = {key: array for key, array in arrays.items() if key not in coordinate_keys}
    return _select_by_name(candidates, FEATURE_NAMES) or [
        key
        for key, array in candidates.items()
        if _is_numeric_array(array, "f")
        and len(array.shape) in (2, 3)
        and array.shape[-1] > max(_COORDINATE_DIMS)
    ]


def get_feature_array(content: Mapping[str, Any], path: Path) -> Any:
    """Returns the features, which `[...]` reads. `path` is for error messages."""
    arrays = _list_arrays(content)
    keys = _find_feature_keys(arrays)
    if not keys:
        raise InputError(
            f"{path} has no `features` or `feats` among {list(arrays)}. "
            "Set --features to the output of a feature extractor."
        )
    if len(keys) > 1:
        raise InputError(
            f"{path} has {len(keys)} arrays that may be the features (first: `{keys[0]}` and "
            f"`{keys[1]}`). Save the one to use as a top-level array named `features`."
        )
    if not _is_numeric_array(arrays[keys[0]]):
        raise InputError(f"{path}: the features are not a numeric array. Regenerate the file.")
    return arrays[keys[0]]


def get_coordinate_array(content: Mapping[str, Any]) -> Any | None:
    """Returns the file's only array that is named as coordinates, or None."""
    arrays = _list_arrays(content)
    keys = _select_by_name(arrays, COORDINATE_NAMES)
    return arrays[keys[0]] if len(keys) == 1 else None


def get_standalone_coordinates(content: Mapping[str, Any], *, accept_unnamed: bool) -> Any | None:
    """Returns the coordinates of a file that has no features, and None for any other file.

    With `accept_unnamed`, a file's only array is coordinates if it has 2 or 4 columns.
    """
    arrays = _list_arrays(content)
    if accept_unnamed and len(arrays) == 1:
        (array,) = arrays.values()
        if _is_numeric_array(array) and array.shape and array.shape[-1] in (0, *_COORDINATE_DIMS):
            return array
    return None if _find_feature_keys(arrays) else get_coordinate_array(arrays)


def get_attributes(node: Any) -> Mapping[str, Any]:
    """Returns the attributes of an HDF5 file or dataset. Other formats have none."""
    return getattr(node, "attrs", {})


def read_origin(content: Mapping[str, Any], feature_array: Any) -> dict[str, str]:
    """Returns the recorded extractor and tiling, in terms that do not depend on the scanner.

    CLAM's `patch_size` and `patch_level` refer to each slide's own pyramid, so they are omitted.
    """
    attributes = {**get_attributes(content), **get_attributes(feature_array)}
    tiling = get_attributes(get_coordinate_array(content))
    origin = {}
    if extractor := _decode_text(attributes.get("encoder", attributes.get("extractor"))):
        name = re.split(r"[/\\]", extractor.rstrip("/\\"))[-1]  # It may be a path to weights.
        origin["extractor"] = _STAMP_VERSION_PATTERN.sub("", name.lower())
    magnification = _parse_size(tiling.get("target_magnification"))  # TRIDENT
    tile_size_px = tiling.get("patch_size") if magnification else attributes.get("tile_size_px")
    for key, value, unit in (
        ("magnification", magnification, "x"),
        ("tile_size_px", _parse_size(tile_size_px), " px"),
        ("tile_size_um", _read_tile_size_um(attributes), " um"),
    ):
        if value:
            origin[key] = f"{value:.4g}{unit}"
    return origin


def _decode_text(value: Any) -> str:
    """Returns a text attribute as encodable text, and an empty string for any other value."""
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def _parse_size(value: Any) -> float | None:
    """Returns the first element of a numeric attribute if it is positive, else None."""
    try:
        size = float(np.ravel(value)[0])
    except (TypeError, ValueError, IndexError):
        return None
    return size if 0 < size < np.inf else None


def _read_tile_size_um(attributes: Mapping[str, Any]) -> float | None:
    """STAMP renamed the attribute in version 2.1."""
    is_micrometers = _decode_text(attributes.get("unit")) == "um"
    old_value = attributes.get("tile_size") if is_micrometers else None
    return _parse_size(attributes.get("tile_size_um", old_value))


def read_coordinates(
    content: Mapping[str, Any], coordinate_array: Any, instance_count: int, path: Path
) -> FeatureCoordinates | None:
    """Reads `coordinate_array` of `content`. Returns None if its unit cannot be determined."""
    is_lazy = isinstance(coordinate_array, _LazyArray)
    stored = np.array(coordinate_array[...] if is_lazy else coordinate_array, np.float64, ndmin=1)
    column_count = stored.shape[-1] if stored.size else 2
    position_count = stored.size // column_count
    if instance_count == 1 and column_count in _COORDINATE_DIMS and position_count > 1:
        raise SlideError(
            f"The file holds slide-level features: one vector for {position_count} tiles, so "
            "there is no value per tile. Tile-level features are required."
        )
    has_valid_shape = column_count in _COORDINATE_DIMS and position_count == instance_count
    if not has_valid_shape or not np.isfinite(stored).all():
        raise InputError(
            f"{path} has `coords` of shape {stored.shape}. Expected finite values of shape "
            f"({instance_count}, 2), one x and y for each instance. Regenerate the file."
        )
    stored = stored.reshape(instance_count, column_count)
    xy = stored[:, :2]

    file_attributes = get_attributes(content)
    if "tile_size_um" in file_attributes or _decode_text(file_attributes.get("unit")) == "um":
        return FeatureCoordinates(xy, "um", _read_tile_size_um(file_attributes))  # STAMP
    if isinstance(content, h5py.File) and "feats" in content:
        return _convert_stamp_v1_coordinates(xy)

    attributes = get_attributes(coordinate_array)
    tile_side = _parse_size(attributes.get("patch_size_level0"))  # TRIDENT
    patch_size, downsample = map(_parse_size, map(attributes.get, ("patch_size", "downsample")))
    if tile_side is None and patch_size and downsample:  # CLAM
        tile_side = patch_size * downsample
    if tile_side is None and column_count == 4:
        box_sides = stored[:, 2:] - xy
        if box_sides.min() <= 0 or np.ptp(box_sides) > 1:  # Not (left, top, right, bottom).
            return None
        tile_side = float(box_sides.max())
    return FeatureCoordinates(xy, "level0_px", tile_side)


def _convert_stamp_v1_coordinates(stored: np.ndarray) -> FeatureCoordinates | None:
    """STAMP 1 stores pixels of the resized slide, and records neither unit nor axis order.

    It writes (y, x) for tiles from its cached JPEG and (x, y) for tiles from the slide. Both are
    in row-major order, so the column that never decreases is y.
    """
    if (stored % _STAMP_V1_TILE_PX).any():
        return None
    is_first_sorted, is_second_sorted = (np.diff(stored, axis=0) >= 0).all(axis=0)
    xy = stored[:, ::-1] if is_first_sorted and not is_second_sorted else stored
    return FeatureCoordinates(xy / _STAMP_V1_TILE_PX * _STAMP_V1_TILE_UM, "um", _STAMP_V1_TILE_UM)


def write_coordinates(file: h5py.File, coordinates: FeatureCoordinates) -> None:
    """Uses STAMP's attribute name for micrometres, and TRIDENT's for pixels."""
    file["coords"] = coordinates.xy
    if coordinates.unit == "um":
        file.attrs["tile_size_um"] = coordinates.tile_side
        file["feats"] = file["features"]  # A hard link: STAMP reads only this name.
        if coordinates.tile_side_px:
            file.attrs["tile_size_px"] = coordinates.tile_side_px
    else:
        file["coords"].attrs["patch_size_level0"] = coordinates.tile_side
