"""The effect of each default of Curriculum II, over cohorts, seeds and kinds of folds.

    python -m experiments.recipe --cohorts=bags/KIRC,bags/LUAD --split_seeds=0,1,2 --out=recipe/a
    python -m experiments.recipe --summarise --out=recipe

A cohort is a directory with clinical.csv and features/.
"""

import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from dcmil_jax.commands.model_flags import SURVIVAL_FLAGS
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import OPTIONS, create_settings
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation import estimates
from dcmil_jax.evaluation.estimates import Summary
from dcmil_jax.evaluation.folds import OPTIMISTIC_WARNING
from dcmil_jax.evaluation.headline import headline, paired_difference
from dcmil_jax.options import NON_NEGATIVE
from dcmil_jax.runtime import distributed, files
from experiments.tables import formats, rows, script
from experiments.tables.cohorts import COHORTS_HELP, find_cohorts
from experiments.tables.rows import FULL_MODEL, Row, RowResult

logger = logging.getLogger("dcmil_jax.experiments")

_TUNED_FLAGS: dict[str, dict[str, Any]] = {
    "deepgraphsurv": {"batch_size": 16, "epochs": 8},
    "mesonet": {"learning_rate": 3e-3},
    "deepattnmisl": {"learning_rate": 1e-3, "epochs": 20},
}
"""Settings that scored higher than a comparison method's defaults on the tuning cohorts."""
ROWS = [
    FULL_MODEL,
    Row("no_mean_path", "--nomean_path", {"mean_path": False}),
    Row("whole_bags", "--sub_bag_size=0", {"sub_bag_size": 0}),
    Row("full_contrast", "--contrast_weight=1", {"contrast_weight": 1}),
    Row("one_model", "--rotations=1", {"rotations": 1}),
    Row("seeds_only", "--rotations=1 --ensemble_size=4", {"rotations": 1, "ensemble_size": 4}),
    *(
        Row(row.name, row.label, {**row.flags, **_TUNED_FLAGS.get(row.name, {})})
        for row in rows.COMPARISON_ROWS
    ),
]
_DEFAULT_ROW_NAMES = (
    *("dcmil", "no_mean_path", "whole_bags", "full_contrast", "one_model"),
    *("abmil", "ridge"),
)
_RESERVED_FLAGS = ("clinical", "features", "slides", "tiles", "seed", "group_by_site", "splits")
_COMMON_FLAGS = sorted(SURVIVAL_FLAGS | {"sweep", "protocol", "horizon_years", "endpoint"})
"""Runs of one row are averaged only if they have equal values for these."""
_RUN_FILE = "recipe_run.json"
_NOTES = (
    "Each cell is a mean with its 95% interval. Seeds are repeated cross-validation of the same "
    "patients, and cohorts are independent and count equally. The interval is for these cohorts.",
    "Differences are paired: the row minus DC-MIL, over the runs that both have.",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeOptions(rows.RowOptions):
    cohorts: Annotated[tuple[Path, ...], COHORTS_HELP] = ()
    split_seeds: Annotated[tuple[int, ...], "Each is one run's --seed.", NON_NEGATIVE] = (0,)
    fold_kinds: Annotated[
        tuple[Literal["random", "hospital"], ...], "random, hospital (--group_by_site) or both."
    ] = ("random", "hospital")
    summarise: Annotated[bool, "Train nothing, and summarize every run under --out."] = False


class RunId(NamedTuple):
    row_name: str
    fold_kind: str
    cohort: str
    seed: int

    def get_reference_id(self) -> "RunId":
        """Returns the id of the full model's run on the same folds."""
        return self._replace(row_name=FULL_MODEL.name)


type Runs = dict[RunId, RowResult]


def run_recipe(**arguments: Any) -> formats.Table:
    """Trains the unfinished runs, and summarizes every run under `out` in `recipe.{csv,md,tex}`."""
    options, flags = script.parse_options(arguments, RecipeOptions)
    output_directory = OPTIONS["out"].parse_value(flags.get("out") or OPTIONS["out"].default)
    if not options.summarise:
        options = dataclasses.replace(options, rows=options.rows or _DEFAULT_ROW_NAMES)
        _train_runs(options, flags, output_directory)
    table = _summarize_runs(find_runs(output_directory))
    if distributed.is_primary_process():
        table.write_files(output_directory, "recipe")
    return table


def _train_runs(options: RecipeOptions, flags: dict[str, Any], output_directory: Path) -> None:
    from dcmil_jax.commands.run import get_study_outputs
    from experiments.tables.training import train_rows

    rows.select_rows(ROWS, options.rows)  # Validates the names before any slow work.
    if conflicts := [name for name in _RESERVED_FLAGS if flags.get(name) is not None]:
        raise InputError(
            f"--cohorts, --split_seeds and --fold_kinds set --{conflicts[0]}. Drop it."
        )
    paths_by_cohort = find_cohorts(options.cohorts)
    studies = itertools.product(paths_by_cohort, options.split_seeds, options.fold_kinds)
    for cohort, seed, fold_kind in studies:
        logger.info("%s, %s folds, seed %d", cohort, fold_kind, seed)
        directory = output_directory / cohort / f"{fold_kind}-seed{seed}"
        study_flags = flags | paths_by_cohort[cohort]
        study_flags |= {"seed": seed, "group_by_site": fold_kind == "hospital", "out": directory}
        settings = create_settings("run", study_flags)
        with open_session(settings, get_study_outputs(settings)):
            results, skip_reasons = train_rows(ROWS, study_flags, options, directory)
            for name, reason in skip_reasons.items():
                logger.warning("%s is not applicable: %s.", name, reason)
            if distributed.is_primary_process():
                for name, result in results.items():
                    values = [*RunId(name, fold_kind, cohort, seed), result.key]
                    files.write_json(directory / "rows" / name / _RUN_FILE, values)


def find_runs(directory: Path) -> Runs:
    """Returns the runs at any depth, sorted by id. Of two with one id, the first path counts."""
    runs: Runs = {}
    first_runs: dict[str, tuple[Path, RowResult]] = {}
    for path in sorted(directory.rglob(_RUN_FILE)):
        if not path.with_name("config.json").exists():  # The row is being replaced.
            continue
        run_id = RunId(*json.loads(path.read_bytes())[: len(RunId._fields)])
        result = RowResult.from_directory(path.parent)
        first_path, first_result = first_runs.setdefault(run_id.row_name, (path, result))
        for name in _COMMON_FLAGS:
            if result.flags.get(name) != first_result.flags.get(name):
                raise InputError(
                    f"{path.parent} and {first_path.parent} differ in --{name}, so they cannot be "
                    "averaged. Rerun one with the other's flags, or move it out of --out."
                )
        runs.setdefault(run_id, result)
    if not runs:
        raise InputError(f"--out: {directory} contains no finished run. Train some with --cohorts.")
    return {run_id: runs[run_id] for run_id in sorted(runs)}


def average_cohorts(summaries: Sequence[Summary], value_range: estimates.ValueRange) -> Summary:
    """Returns the unweighted mean of independent estimates."""
    if any(summary.mean is None or summary.low is None for summary in summaries):
        return Summary(reason="a cohort has no interval")
    means, lows, highs = np.array([(s.mean, s.low, s.high) for s in summaries], float).T
    # One end of an interval may be clipped to `value_range`.
    standard_errors = np.maximum(highs - means, means - lows) / estimates.Z95
    variance = float(standard_errors @ standard_errors) / len(summaries) ** 2
    return Summary.from_variance(float(means.mean()), variance, value_range)


def _concatenate_repeats(runs: Runs, run_ids: Sequence[RunId]) -> pd.DataFrame:
    """Returns the fold predictions of one cohort's seeds as repeated cross-validation."""
    tables = [runs[run_id].fold_predictions.assign(seed=run_id.seed) for run_id in run_ids]
    predictions = pd.concat(tables, ignore_index=True)
    return predictions.assign(fold=predictions.groupby(["seed", "fold"]).ngroup())


class _RowStatistics(NamedTuple):
    run_count: int
    paired_run_count: int
    c_index: Summary
    difference: Summary

    def create_csv_columns(self) -> dict[str, Any]:
        return (
            {"runs": self.run_count, "paired_runs": self.paired_run_count}
            | formats.create_csv_columns("c_index", self.c_index)
            | formats.create_csv_columns("difference", self.difference)
        )


def _select_paired_ids(runs: Runs, run_ids: Sequence[RunId]) -> list[RunId]:
    """Returns the ids, other than the full model's, whose reference is in `runs`."""
    return [i for i in run_ids if i.row_name != FULL_MODEL.name and i.get_reference_id() in runs]


def _summarize_cohort(runs: Runs, run_ids: Sequence[RunId]) -> _RowStatistics:
    patients, difference = runs[run_ids[0]].patients, Summary()
    if paired_ids := _select_paired_ids(runs, run_ids):
        difference = paired_difference(
            _concatenate_repeats(runs, paired_ids),
            _concatenate_repeats(runs, [run_id.get_reference_id() for run_id in paired_ids]),
            patients,
        )
    c_index = headline(_concatenate_repeats(runs, run_ids), patients)
    return _RowStatistics(len(run_ids), len(paired_ids), c_index, difference)


def _average_statistics(cohorts: Sequence[_RowStatistics]) -> _RowStatistics:
    differences = [cohort.difference for cohort in cohorts if cohort.paired_run_count]
    return _RowStatistics(
        sum(cohort.run_count for cohort in cohorts),
        sum(cohort.paired_run_count for cohort in cohorts),
        average_cohorts([cohort.c_index for cohort in cohorts], estimates.CONCORDANCE_RANGE),
        average_cohorts(differences, estimates.DIFFERENCE_RANGE) if differences else Summary(),
    )


def _summarize_runs(runs: Runs) -> formats.Table:
    """The CSV file has each cohort and their mean, and the text formats only the mean."""
    warning = OPTIMISTIC_WARNING if any(result.is_optimistic for result in runs.values()) else ""
    csv_rows, text_rows = [], []
    for fold_kind, row in itertools.product(("random", "hospital"), ROWS):
        run_ids = [id_ for id_ in runs if (id_.fold_kind, id_.row_name) == (fold_kind, row.name)]
        if not run_ids:
            continue
        statistics_by_cohort = {
            cohort: _summarize_cohort(runs, list(cohort_ids))
            for cohort, cohort_ids in itertools.groupby(run_ids, lambda run_id: run_id.cohort)
        }
        mean = _average_statistics(list(statistics_by_cohort.values()))
        paired_ids = _select_paired_ids(runs, run_ids)
        note = ""
        if count := sum(
            runs[id_].digest == runs[id_.get_reference_id()].digest for id_ in paired_ids
        ):
            note = f"the same risks as DC-MIL in {count} of {len(paired_ids)} runs"
        for cohort, statistics in [*statistics_by_cohort.items(), ("(mean)", mean)]:
            csv_rows.append(
                {"folds": fold_kind, "row": row.name, "cohort": cohort}
                | statistics.create_csv_columns()
                | {"note": note if statistics is mean else "", "warning": warning}
            )
        text_rows.append(
            {
                "Folds": fold_kind,
                "Row": row.label,
                "Cohorts": str(len(statistics_by_cohort)),
                "Runs (paired)": f"{mean.run_count} ({mean.paired_run_count})",
                "C-index": str(mean.c_index),
                "Difference": str(mean.difference) if paired_ids else "",
                "Note": note,
            }
        )
    return formats.Table(
        title="The recipe of Curriculum II" + (f" ({warning})" if warning else ""),
        csv_table=pd.DataFrame(csv_rows),
        text_table=pd.DataFrame(text_rows),
        notes=[*_NOTES, f"Cohorts: {', '.join(sorted({run_id.cohort for run_id in runs}))}."],
    )


if __name__ == "__main__":
    row_names = ", ".join(row.name for row in ROWS)
    script.run_script(run_recipe, RecipeOptions, f"{__doc__}Rows: {row_names}")
