"""A table's cohorts: their inputs, their names, and the directories of their results."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.clinical.filters import parse_clause
from dcmil_jax.commands.compare import read_study
from dcmil_jax.commands.settings import Settings
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files

COHORTS_HELP = "Directories, each with clinical.csv and features/, or a directory of those."
_COHORT_FILE = "cohort.json"
_MAX_ACRONYM_LENGTH = 4
_MIN_SHARED_FRACTION = 0.5


def find_cohorts(paths: Sequence[Path]) -> dict[str, dict[str, Path]]:
    """Returns the flags `clinical` and `features` of each cohort, by its directory's name."""
    directories = []
    for path in paths:
        children = sorted(file.parent for file in path.glob("[!.]*/clinical.csv"))
        is_parent = children and not (path / "features").exists()
        directories += children if is_parent else [path]
    flags_by_name = {
        path.resolve().name: {"clinical": path / "clinical.csv", "features": path / "features"}
        for path in directories
    }
    if not flags_by_name or len(flags_by_name) < len(directories):
        raise InputError("--cohorts needs one or more directories, with distinct names.")
    for flags in flags_by_name.values():
        if missing_paths := [path for path in flags.values() if not path.exists()]:
            raise InputError(f"--cohorts: {missing_paths[0]} does not exist.")
    return flags_by_name


def create_default_name(settings: Settings) -> str:
    """Returns the single values that `--where` selects, or the table's or its directory's name.

    The table is published. Other clauses may list patients, and a resolved path would name the
    working directory.
    """
    name, path = "", settings.paths.clinical
    clauses = map(parse_clause, settings.cohort.where)
    if values := [c.operands[0] for c in clauses if c.operator == "=" and len(c.operands) == 1]:
        name = " ".join(values)
    elif isinstance(path, Path):
        name = path.parent.name if path.stem.lower() == "clinical" else path.stem
    name = name.strip(". ") or "Cohort"
    return name.upper() if len(name) <= _MAX_ACRONYM_LENGTH else name


@dataclasses.dataclass(frozen=True, kw_only=True)
class CohortResults:
    """What a table shows of one cohort. It is stored, so that later cohorts add columns."""

    name: str
    column_index: int
    endpoint: str | None
    descriptions: dict[str, str]
    """The caption's phrases, by topic."""
    notes: list[str]
    records: list[dict[str, Any]]
    """For each row of the table, its line of the CSV file."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return cls(**json.loads((directory / _COHORT_FILE).read_bytes()))

    def write_file(self, directory: Path) -> None:
        files.write_json(directory / _COHORT_FILE, self)


def read_cohort_results(table_directory: Path) -> dict[Path, CohortResults]:
    """Returns the stored cohorts by directory, in the order of their columns."""
    paths = [
        *table_directory.glob(_COHORT_FILE),
        *table_directory.glob(f"cohorts/*/{_COHORT_FILE}"),
    ]
    results = {path.parent: CohortResults.from_directory(path.parent) for path in paths}
    return dict(sorted(results.items(), key=lambda item: item[1].column_index))


def select_cohort_directory(
    table_directory: Path, name: str, cohort: Cohort, *, is_name_explicit: bool, is_alone: bool
) -> tuple[Path, str]:
    """Returns the directory of a cohort's results, and its name in the table.

    A stored cohort of that name is replaced if the user chose the name, or if it has the same
    patients. Otherwise the name gets a number. A table's first cohort, if it `is_alone` in its
    command, is stored in `table_directory` itself, and any other in `cohorts/NAME`.
    """
    stored = read_cohort_results(table_directory)
    directories_by_name = {results.name: directory for directory, results in stored.items()}
    for unique_name in _generate_numbered_names(name):
        if (directory := directories_by_name.get(unique_name)) is None:
            break
        has_equal_endpoint = stored[directory].endpoint == cohort.endpoint
        if is_name_explicit or (has_equal_endpoint and _may_replace_rows(directory, cohort)):
            return directory, unique_name
    if is_alone and not stored and _may_replace_rows(table_directory, cohort):
        return table_directory, unique_name
    stems = (
        re.sub(r"[^\w-]+", "_", text).lower() for text in _generate_numbered_names(unique_name)
    )
    directories = (table_directory / "cohorts" / stem for stem in stems)
    return next(directory for directory in directories if directory not in stored), unique_name


def _generate_numbered_names(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))


def _may_replace_rows(directory: Path, cohort: Cohort) -> bool:
    """Returns whether it has no rows, or most of their patients and outcomes are in `cohort`."""
    path = min(directory.glob("rows/*/config.json"), default=None)
    if path is None:
        return True
    patients = read_study(path.parent).results.patients
    shared = pd.merge(patients.round(), cohort.patients[patients.columns].round())
    return len(shared) > _MIN_SHARED_FRACTION * len(patients)
