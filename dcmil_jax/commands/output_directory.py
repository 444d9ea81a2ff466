"""Prevents a command from overwriting the user's files, or another command's results."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed, files, staging

logger = logging.getLogger(__name__)

STORE_OUTPUTS = ("tiles", "qc", "slides.csv")
_MANIFEST_FILE = ".dcmil.json"
_LOCK_FILE = ".lock"
_FOLD_LOCK_TIMEOUT_SECONDS = 1
"""Longer than another command holds a lock merely to test it or to update the manifest."""
_CHECKSUM_FILE = ".dcmil-checksums.json"
# Any command may update a tile store.
_SHARED_OUTPUTS = (*STORE_OUTPUTS, "converted_tiles")
_FOLD_JOB_OUTPUTS = (*_SHARED_OUTPUTS, "work", "tensorboard")
# Where these commands share an output name with another command, that file is cheap to regenerate.
_REPLACEABLE_COMMANDS = ("cohort", "tile", "encode", "explain")


@contextlib.contextmanager
def reserve_output_paths(
    command: str, directory: Path, names: Sequence[str], flags: Mapping[str, Any]
) -> Iterator[None]:
    """Locks `directory` and records `names` in its manifest, or raises an `InputError`.

    They are recorded beforehand, so that a killed command can resume. Names that the command then
    leaves unchanged return to their previous owner.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(directory / _LOCK_FILE, blocking=False))
            for path in directory.glob(f"{_LOCK_FILE}-fold*"):
                with filelock.FileLock(path, blocking=False):
                    pass
        except filelock.Timeout:
            raise InputError(
                f"Another dcmil command is writing to {directory}. Wait for it, or change --out."
            ) from None
        staging.complete_commit(directory)
        validate_output_paths(command, directory, names, flags)
        previous_owners = _read_manifest(directory)
        for name in names:
            files.remove_partial_files(directory / name)
        files.write_json(
            directory / _MANIFEST_FILE, previous_owners | dict.fromkeys(names, command)
        )
        signatures = {name: _get_signature(directory / name) for name in names}
        try:
            yield
        finally:
            owners = _read_manifest(directory)
            for name, signature in signatures.items():
                if _get_signature(directory / name) == signature:
                    del owners[name]
                    owners |= {name: previous_owners[name]} if signature else {}
            files.write_json(directory / _MANIFEST_FILE, owners)


@contextlib.contextmanager
def reserve_fold(
    fold_index: int, command: str, directory: Path, names: Sequence[str], flags: Mapping[str, Any]
) -> Iterator[None]:
    """Locks one fold of `directory`, against its other jobs and all commands without `--fold`."""
    with contextlib.ExitStack() as stack:
        try:
            path = directory / f"{_LOCK_FILE}-fold{fold_index}"
            stack.enter_context(filelock.FileLock(path, timeout=_FOLD_LOCK_TIMEOUT_SECONDS))
        except filelock.Timeout:
            raise InputError(
                f"Another job is training --fold={fold_index} in {directory}. Wait for it, or "
                "change --out."
            ) from None
        with _wait_for_lock(directory):
            validate_output_paths(command, directory, names, flags)
            owners = {name: command for name in names if name in _FOLD_JOB_OUTPUTS}
            files.write_json(directory / _MANIFEST_FILE, _read_manifest(directory) | owners)
        yield


@contextlib.contextmanager
def lock_shared_work(directory: Path) -> Iterator[None]:
    """Within `reserve_fold`, admits one job at a time to work that all folds need."""
    with (
        _wait_for_lock(directory) if distributed.is_primary_process() else contextlib.nullcontext()
    ):
        distributed.wait_for_processes()
        yield
        distributed.wait_for_processes()


@contextlib.contextmanager
def _wait_for_lock(directory: Path) -> Iterator[None]:
    lock = filelock.FileLock(directory / _LOCK_FILE)
    try:
        lock.acquire(timeout=_FOLD_LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        logger.info("Waiting for another dcmil command in %s.", directory)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def stage_outputs(directory: Path, replaced_patterns: Sequence[str] = ()) -> Iterator[Path]:
    """`staging.stage_files` for all processes, which also records each table's checksum.

    Existing paths that match `replaced_patterns` and have no new version are deleted.
    """
    if not distributed.is_primary_process():
        distributed.wait_for_processes()
        yield directory / staging.STAGING_DIRECTORY
        return
    staging.complete_commit(directory)
    replaced_paths = [path for pattern in replaced_patterns for path in directory.glob(pattern)]
    replaced_names = [path.relative_to(directory).as_posix() for path in replaced_paths]
    with staging.stage_files(directory, replaced_names) as staging_directory:
        distributed.wait_for_processes()
        yield staging_directory
        checksums = {path.name: files.hash_file(path) for path in staging_directory.glob("*.csv")}
        _validate_checksums(directory, checksums)  # The user may have edited one during training.
        files.write_json(staging_directory / _CHECKSUM_FILE, _read_checksums(directory) | checksums)


def reserve_secondary_path(command: str, directory: Path, name: str) -> Path:
    """Returns the path of `name` or, if that has another owner, of `<command>_<name>`."""
    owners = _read_manifest(directory)
    if (directory / name).exists() and owners.get(name) != command:
        return directory / f"{command}_{name}"
    files.write_json(directory / _MANIFEST_FILE, owners | {name: command})
    checksums = _read_checksums(directory)
    if checksums.pop(name, None):  # The caller writes the file without `stage_outputs`.
        files.write_json(directory / _CHECKSUM_FILE, checksums)
    return directory / name


def validate_output_paths(
    command: str, directory: Path, names: Sequence[str], flags: Mapping[str, Any]
) -> None:
    """Raises an `InputError` if `command` may not replace one of `names`. Writes nothing."""
    owners = _read_manifest(directory)
    for name in names:
        _validate_output_path(command, directory / name, owners.get(name), flags)
    _validate_checksums(directory, names)


def _validate_output_path(
    command: str, path: Path, owner: str | None, flags: Mapping[str, Any]
) -> None:
    for flag, value in flags.items():
        is_input = flag != "out" and isinstance(value, Path)
        if is_input and value.resolve().is_relative_to(path.resolve()):
            raise InputError(f"`{command}` would replace its --{flag}, {value}. Change --out.")
    is_replaceable = path.name in _SHARED_OUTPUTS or owner in (command, *_REPLACEABLE_COMMANDS)
    if path.exists() and not (owner and is_replaceable):
        origin = f"a result of `dcmil {owner}`" if owner else "not written by dcmil"
        raise InputError(f"`{command}` would replace {path}, {origin}. Change --out.")


def _validate_checksums(directory: Path, names: Iterable[str]) -> None:
    checksums = _read_checksums(directory)
    for path in (directory / name for name in names if name in checksums):
        if path.is_file() and files.hash_file(path) != checksums[path.name]:
            raise InputError(
                f"{path} was edited after dcmil wrote it, and this command would replace it. "
                "Move it out of that directory, or change --out."
            )


def _read_checksums(directory: Path) -> dict[str, str]:
    path = directory / _CHECKSUM_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def _get_signature(path: Path) -> tuple[int, int] | None:
    return files.get_file_signature(path) if path.exists() else None


def _read_manifest(directory: Path) -> dict[str, str]:
    """Returns the command that wrote each name."""
    path = directory / _MANIFEST_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}
