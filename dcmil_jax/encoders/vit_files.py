"""A ViT's files, in a directory or on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors

from dcmil_jax import registry
from dcmil_jax.encoders.vit_presets import find_preset
from dcmil_jax.errors import InputError
from dcmil_jax.models.vit_conversion import ViTCheckpoint
from dcmil_jax.runtime import hub
from dcmil_jax.runtime.torch_files import load_torch_file

_INDEX_SUFFIX = ".index.json"
_WEIGHTS_NAMES = (
    *("model.safetensors", f"model.safetensors{_INDEX_SUFFIX}"),
    *("pytorch_model.bin", f"pytorch_model.bin{_INDEX_SUFFIX}"),
)
_SNAPSHOT_PATH = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/(\w+)$")


@dataclasses.dataclass(kw_only=True)
class ModelFiles:
    """The files in `directory` or, if that is None, those of `repository` on the hub.

    The hub's cache is searched first, so a model that was used once needs no network.
    """

    directory: Path | None = None
    repository: str | None = None
    revision: str | None = None
    """The first file from the hub sets this to its commit, so that all files are of one commit."""

    @classmethod
    def from_name(cls, name: str) -> Self:
        """`name` is a directory, or `OWNER/NAME[@REVISION]`."""
        if registry.is_hub_name(name):
            repository, _, revision = name.partition("@")
            return cls(repository=repository, revision=revision or None)
        if not (directory := Path(name).expanduser()).is_dir():
            raise InputError("is neither a directory nor OWNER/NAME on the Hugging Face hub")
        if match := _SNAPSHOT_PATH.search(directory.resolve().as_posix()):
            return cls(directory=directory, repository=f"{match[1]}/{match[2]}", revision=match[3])
        return cls(directory=directory)

    def find_file(self, *names: str) -> Path | None:
        """Returns the first of the alternative `names` that exists."""
        if directory := self.directory:
            return next((directory / name for name in names if (directory / name).is_file()), None)
        assert self.repository
        paths = (hub.find_cached_file(self.repository, name, self.revision) for name in names)
        if path := next(filter(None, paths), None) or self._download_file(self.repository, names):
            self.revision = path.parent.name
        return path

    def _download_file(self, repository: str, names: Sequence[str]) -> Path | None:
        try:
            for name in names:
                with contextlib.suppress(hub.MissingFileError):
                    return hub.download_file(repository, name, self.revision)
        except hub.DownloadError as error:
            raise _create_download_error(repository, error) from error
        return None

    def get_file(self, *names: str) -> Path:
        if path := self.find_file(*names):
            return path
        raise InputError(f"has no {' or '.join(names)}")

    def read_json(self, name: str) -> Any:
        """Returns None if there is no such file."""
        path = self.find_file(name)
        return _read_json(path) if path else None

    def get_weights_paths(self) -> list[Path]:
        """Returns the one file of weights, or each shard."""
        path = self.get_file(*_WEIGHTS_NAMES)
        if not path.name.endswith(_INDEX_SUFFIX):
            return [path]
        shard_names = set(_read_json(path).get("weight_map", {}).values())
        return [self.get_file(name) for name in sorted(shard_names)]


def open_checkpoint(paths: Sequence[Path]) -> ViTCheckpoint:
    """Reads the names and shapes of the tensors in safetensors or PyTorch files."""
    shapes: dict[str, tuple[int, ...]] = {}
    readers: dict[str, Callable[[str], np.ndarray]] = {}
    for path in paths:
        open_file = _open_safetensors if path.suffix == ".safetensors" else _open_torch_file
        file_shapes, read_tensor = open_file(path)
        shapes |= file_shapes
        readers |= dict.fromkeys(file_shapes, read_tensor)
    return ViTCheckpoint(shapes, lambda name: readers[name](name))


def _open_safetensors(path: Path) -> tuple[dict[str, Any], Callable[[str], np.ndarray]]:
    @contextlib.contextmanager
    def open_file() -> Iterator[Any]:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise InputError(f"has a corrupt {path} ({error}). Download it again") from None

    def read_tensor(name: str) -> np.ndarray:
        with open_file() as file:  # An open file would keep each page that was read mapped.
            return file.get_tensor(name)

    with open_file() as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    return shapes, read_tensor


def _open_torch_file(path: Path) -> tuple[dict[str, Any], Callable[[str], np.ndarray]]:
    try:
        content = load_torch_file(path)
    except InputError as error:
        raise InputError(f"cannot be loaded: {str(error).removesuffix('.')}") from None
    items = content.items() if isinstance(content, dict) else ()
    tensors = {name: value for name, value in items if isinstance(value, np.ndarray)}
    return {name: tensor.shape for name, tensor in tensors.items()}, tensors.__getitem__


def _read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise InputError(f"has a {path.name} that is not a JSON object")


def _create_download_error(repository: str, error: hub.DownloadError) -> InputError:
    access = (
        f"Request access at https://huggingface.co/{repository}. Once it is granted, run "
        "`hf auth login`, or set HF_TOKEN to a token of that account"
    )
    if isinstance(error, hub.AccessDeniedError):
        return InputError(f"is gated. {access}")
    preset = find_preset(repository)
    return InputError(
        f"is no directory, and could not be downloaded ({error}). "
        f"{f'It is gated. {access}. ' if preset and preset.is_gated else ''}"
        f"Without a network, run `hf download {repository} --local-dir "
        f"{repository.partition('/')[2]}` on another machine, and pass that directory"
    )
