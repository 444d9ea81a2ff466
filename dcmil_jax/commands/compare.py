"""`dcmil compare`: paired differences between methods, each of one or more seeds."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dcmil_jax.clinical.cohort import add_strata
from dcmil_jax.clinical.risk_files import read_risk_file
from dcmil_jax.commands.model_flags import select_model_flags
from dcmil_jax.commands.output_directory import stage_outputs
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.comparison import StudyResults, compare_methods
from dcmil_jax.runtime import files

logger = logging.getLogger(__name__)

_SEED_FLAGS = ("seed", "weight_seed")
_FOLD_FLAGS = ("folds", "repeats", "group_by_site", "splits")
_SOURCE_FLAGS = ("features", "tiles", "slides")


@dataclasses.dataclass(frozen=True)
class CompareResult:
    table: pd.DataFrame
    """The content of comparison.csv."""
    path: Path
    summary: str

    def __str__(self) -> str:
        return f"{self.summary}\nWrote {self.path}"


class RecordedStudy(NamedTuple):
    results: StudyResults
    config: dict[str, Any]
    """The content of config.json."""


@define_command
def compare(settings: Settings) -> CompareResult:
    """Computes each method minus the first, in C-index and in AUC at the first study's horizon.

    Each of `runs` is a study's directory, or another tool's table of patient_id,fold,risk. Studies
    that differ only in seed are one method.
    """
    path = settings.paths.out / "comparison.csv"
    with open_session(settings, (path.name,)):
        table, summary = compare_methods(_read_methods(settings.paths.runs))
        with stage_outputs(settings.paths.out) as staging_directory:
            files.write_csv(staging_directory / path.name, table)
    return CompareResult(table, path, summary)


def _read_methods(paths: Sequence[Path]) -> list[list[StudyResults]]:
    """Returns each method's studies, in the order of their first path. A path counts once."""
    paths = list({path.resolve(): path for path in paths}.values())
    if len(paths) < 2:
        raise InputError("`compare` needs two or more output directories: dcmil compare RUN RUN...")
    studies = {path: read_study(path) for path in paths if path.is_dir()}
    if not studies:
        raise InputError(
            "`compare` takes the outcomes from a study. Add the --out directory of a `dcmil run`, "
            "or of a `dcmil predict --clinical`, on the same patients."
        )
    studies = _share_strata(studies)
    groups: dict[Path, list[RecordedStudy]] = {}
    for path, study in studies.items():
        first_paths = (key for key, group in groups.items() if _is_another_seed(study, group))
        groups.setdefault(next(first_paths, path), []).append(study)
    methods = {path: [study.results for study in group] for path, group in groups.items()}
    first_study = next(iter(studies.values())).results
    for path in paths:
        if path not in studies:
            methods[path] = [
                dataclasses.replace(
                    first_study, name=str(path), fold_predictions=table, is_optimistic=False
                )
                for table in read_risk_file(path, first_study.patients["patient_id"].tolist())
            ]
    return [methods[path] for path in paths if path in methods]


def _share_strata(studies: Mapping[Path, RecordedStudy]) -> dict[Path, RecordedStudy]:
    """Gives all studies the strata of the first that has any, so that they rank the same pairs."""
    tables = (study.results.patients for study in studies.values())
    if (stratified := next((table for table in tables if "stratum" in table), None)) is None:
        return dict(studies)
    logger.info("Patients are compared only within the strata of the first study with --strata.")
    shared = {}
    for path, (results, config) in studies.items():
        patients = add_strata(results.patients.drop(columns="stratum", errors="ignore"), stratified)
        patients = patients.fillna({"stratum": ""})
        shared[path] = RecordedStudy(dataclasses.replace(results, patients=patients), config)
    return shared


def _is_another_seed(study: RecordedStudy, group: Sequence[RecordedStudy]) -> bool:
    """Returns whether `study` differs from each study of `group` in its seeds and nothing else.

    Studies with equal seeds differ in something that is not recorded, such as a library.
    """
    if _get_seeds(study.config) in [_get_seeds(member.config) for member in group]:
        return False
    has_equal_folds = study.results.test_sets == group[0].results.test_sets
    ignored_names = _SEED_FLAGS + _FOLD_FLAGS * has_equal_folds
    flags, group_flags = _get_method_flags(study.config), _get_method_flags(group[0].config)
    names = (flags.keys() | group_flags.keys()).difference(ignored_names)
    return all(flags.get(name) == group_flags.get(name) for name in names)


def _get_seeds(config: Mapping[str, Any]) -> tuple[int | None, int | None]:
    seed, weight_seed = map(config["settings"].get, _SEED_FLAGS)
    return seed, seed if weight_seed is None else weight_seed


def _get_method_flags(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags and the code that affect the risks. An input is its checksum or path."""
    flags = config["settings"] | config.get("input_checksums", {})
    # Slides and their tile store have one checksum.
    source = next(filter(None, map(flags.get, _SOURCE_FLAGS)), None)
    inputs = {"clinical": flags.get("clinical"), "source": source}
    return select_model_flags(flags) | inputs | {"source_hash": config.get("source_hash")}


def read_study(directory: Path) -> RecordedStudy:
    for name in ("fold_predictions.csv", "cohort.csv", "config.json"):
        if not (directory / name).is_file():
            raise InputError(
                f"{directory} has no {name}. Name the --out directory of a finished `dcmil run`, "
                "or of `dcmil predict --clinical`."
            )
    try:
        config = json.loads((directory / "config.json").read_bytes())
        results = StudyResults(
            name=str(directory),
            fold_predictions=_read_table(
                directory / "fold_predictions.csv", fold=int, role=str, risk=float
            ),
            patients=_read_table(directory / "cohort.csv", time_days=float, event=bool),
            horizon_years=config["settings"]["horizon_years"],
            is_optimistic=config["settings"].get("protocol") == "paper",
        )
    except (ValueError, KeyError) as error:
        raise InputError(
            f"Cannot parse the results in {directory}: {error}. "
            f"Rerun `dcmil run --out={directory}` to regenerate them."
        ) from None
    return RecordedStudy(results, config)


def _read_table(path: Path, **column_types: type) -> pd.DataFrame:
    table = pd.read_csv(
        path,
        dtype=column_types,
        converters=dict.fromkeys(("patient_id", "stratum"), files.unescape_formula),
        keep_default_na=False,
    )
    return table[["patient_id", *column_types, *table.columns.intersection(["stratum"])]]
