"""Replaces several files in one transaction, so that a kill or a full disk loses no old file."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from dcmil_jax.runtime import files

STAGING_DIRECTORY = ".staging"
_COMMITTED_DIRECTORY = ".committed"
_STALE_NAMES_FILE = ".stale.json"


@contextlib.contextmanager
def stage_files(directory: Path, replaced_names: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a directory whose contents move into `directory` if the block does not raise.

    `replaced_names` are relative paths that are deleted unless they have a new version. One rename
    commits the change, and `complete_commit` finishes it if the process is killed after that.
    """
    complete_commit(directory)
    staging_directory = directory / STAGING_DIRECTORY
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        stale_names = [name for name in replaced_names if not (staging_directory / name).exists()]
        files.write_json(staging_directory / _STALE_NAMES_FILE, stale_names)
        # Creating a directory can fail on a full disk, so it precedes the commit.
        for subdirectory in staging_directory.glob("*/"):
            (directory / subdirectory.name).mkdir(exist_ok=True)
        staging_directory.rename(directory / _COMMITTED_DIRECTORY)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    complete_commit(directory)


def complete_commit(directory: Path) -> None:
    """Moves committed files into `directory`, and discards uncommitted ones. It is idempotent."""
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
    committed_directory = directory / _COMMITTED_DIRECTORY
    if (stale_names_path := committed_directory / _STALE_NAMES_FILE).exists():
        for entry in _list_entries(committed_directory):
            target = directory / entry.relative_to(committed_directory)
            target.parent.mkdir(exist_ok=True)
            if entry.is_dir():
                _remove_path(target)
            entry.replace(target)
        for name in json.loads(stale_names_path.read_bytes()):
            _remove_path(directory / name)
    shutil.rmtree(committed_directory, ignore_errors=True)


def _list_entries(directory: Path) -> list[Path]:
    """Returns the children of the subdirectories, and then the files in `directory` itself.

    Subdirectories are merged, not replaced, which keeps a user's own files in them. In this order,
    a checkpoint or a figure moves before the file that refers to it.
    """
    top_level_files = [path for path in directory.iterdir() if path.is_file()]
    entries = [*sorted(directory.glob("*/*"), key=Path.is_file), *top_level_files]
    return [path for path in entries if path.name != _STALE_NAMES_FILE]


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
