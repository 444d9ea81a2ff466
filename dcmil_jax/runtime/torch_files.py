"""Reads PyTorch's .pt and .pth files as NumPy data. No code in a pickle is run."""

import collections
import functools
import io
import pickle
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dcmil_jax.errors import InputError

_PARSE_ERRORS = (
    *(RuntimeError, EOFError, LookupError, ValueError, OSError, struct.error),
    *(TypeError, AttributeError, OverflowError, MemoryError),
)
_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_NUMPY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")
_DTYPES_BY_STORAGE_CLASS = {
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    # A bfloat16 is the upper 2 bytes of a float32, and is widened to one while it is read.
    "BFloat16Storage": "<f4",
}


def load_torch_file(path: Path) -> Any:
    """Returns the content of `path` with tensors as arrays.

    Tensors in PyTorch's zip format are memory-mapped, so getting a shape reads no data.
    """
    try:
        torch = _import_torch()
    except ImportError:
        raise InputError(
            f"{path} is a PyTorch file, and torch is not installed. Run `pip install torch`."
        ) from None
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_ZIP_SIGNATURE):
                return _convert_to_numpy(_read_legacy_format(file, path.stat().st_size), torch)
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is corrupt, or contains Python objects that could run code. "
            "Save only tensors, as in torch.save(model.state_dict(), path)."
        ) from None
    except _PARSE_ERRORS as error:
        raise InputError(f"{path} cannot be read as a PyTorch file ({error}).") from None
    return _convert_to_numpy(content, torch)


@functools.cache
def _import_torch() -> Any:
    """Imports PyTorch, and allows it to unpickle the numeric NumPy arrays that TRIDENT saves."""
    import torch

    constructors: list[Any] = [np.zeros(0).__reduce__()[0], np.float32(0).__reduce__()[0]]
    safe_globals: list[Any] = [
        np.ndarray,
        np.dtype,
        *(type(np.dtype(code)) for code in "?bBhilqefd"),
    ]
    for module in _NUMPY_MODULES:
        safe_globals += [(function, f"{module}.{function.__name__}") for function in constructors]
    # The `safe_globals` context manager edits the same process-wide set, and its exit would remove
    # these entries while another thread is loading a file.
    torch.serialization.add_safe_globals(safe_globals)
    return torch


def _read_legacy_format(file: io.BufferedReader, file_size: int) -> Any:
    """Reads the format that `torch.save` wrote before PyTorch 1.6.

    Published weights and feature files still use it, but PyTorch 2.16 loads it only with
    `weights_only=False`, which runs code in the file. The file holds five pickles (magic number,
    format version, system information, content, storage keys), then each storage's element count
    and little-endian data.
    """
    storages: dict[str, tuple[str, np.ndarray]] = {}

    def read_pickle() -> Any:
        return _LegacyUnpickler(file, file_size, storages).load()

    if not file.peek().startswith(pickle.PROTO) or read_pickle() != _LEGACY_MAGIC_NUMBER:
        raise ValueError("it has neither a zip header nor the magic number of `torch.save`")
    _, _, content, storage_keys = (read_pickle() for _ in range(4))
    if sorted(storage_keys) != sorted(storages):
        raise ValueError("its storage keys do not match its tensors")
    for key in storage_keys:
        storage_class, storage = storages[key]
        (element_count,) = struct.unpack("<q", file.read(8))
        if element_count != storage.size:
            raise ValueError(f"storage {key} has {element_count} elements, expected {storage.size}")
        is_bfloat16 = storage_class == "BFloat16Storage"
        buffer = np.empty(storage.size, "<u2") if is_bfloat16 else storage
        if file.readinto(buffer.data) != buffer.nbytes:
            raise EOFError(f"storage {key} is truncated")
        if is_bfloat16:
            storage.view("<u2")[1::2] = buffer
    return content


class _LegacyUnpickler(pickle.Unpickler):
    """Builds only plain containers and numeric arrays, and imports nothing that a file names.

    Each tensor is a view of an array in `storages`, which the caller fills afterwards.
    """

    def __init__(
        self, file: io.BufferedReader, file_size: int, storages: dict[str, tuple[str, np.ndarray]]
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self._file_size = file_size
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch" | "torch.cuda", _ if name in _DTYPES_BY_STORAGE_CLASS:
                return name
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._create_tensor_view
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch", "Size":
                return tuple
            case "_codecs", "encode":  # Pickle protocol 2 stores bytes as Latin-1 text.
                return lambda text, _: text.encode("latin-1")
            case "__builtin__", "bytes":
                return lambda: b""
            case "numpy", "ndarray":  # Only an argument of `_reconstruct`, so not callable here.
                return name
            case "numpy", "dtype":
                return self._create_numeric_dtype
            case _, "_reconstruct" if module in _NUMPY_MODULES:
                return lambda *_: np.empty(0)
            case _, "scalar" if module in _NUMPY_MODULES:
                return lambda dtype, data: np.frombuffer(data, dtype)[0]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")

    def persistent_load(self, persistent_id: Any) -> str:
        """Allocates the storage that `persistent_id` describes, and returns its key."""
        kind, storage_class, key, _device, element_count, view_metadata = persistent_id
        if kind != "storage" or view_metadata is not None:
            raise pickle.UnpicklingError(f"persistent id {persistent_id!r} is not allowed")
        if element_count > self._file_size:
            raise EOFError(f"storage {key} is larger than the file")
        if key not in self._storages:
            storage = np.zeros(element_count, _DTYPES_BY_STORAGE_CLASS[storage_class])
            self._storages[key] = storage_class, storage
        return key

    def _create_tensor_view(
        self, key: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
    ) -> np.ndarray:
        _storage_class, storage = self._storages[key]
        if 0 in shape:
            return np.empty(shape, storage.dtype)
        last_index = offset + sum(
            (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
        )
        if min((offset, *shape, *strides)) < 0 or last_index >= storage.size:
            raise ValueError(f"a tensor of shape {shape} exceeds storage {key}")
        byte_strides = [stride * storage.itemsize for stride in strides]
        return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)

    def _create_numeric_dtype(self, code: str, *_: Any) -> np.dtype:
        dtype = np.dtype(code, copy=True)
        if dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"dtype {dtype} is not allowed")
        return dtype


def _convert_to_numpy(value: Any, torch: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, Mapping):
        return {name: _convert_to_numpy(item, torch) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_numpy(item, torch) for item in value]
    return value
