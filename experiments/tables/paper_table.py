"""One of the paper's tables, from flags to files."""

import dataclasses
import functools
import logging
import shutil
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.commands.output_directory import reserve_secondary_path
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import Settings, create_settings
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.folds import OPTIMISTIC_WARNING, ScoredFolds
from dcmil_jax.evaluation.headline import paired_difference
from dcmil_jax.evaluation.metrics import METRICS
from dcmil_jax.runtime import distributed
from experiments.tables import captions, cohorts, formats, script
from experiments.tables.cohorts import COHORTS_HELP, CohortResults
from experiments.tables.layout import METRIC_LABELS, Cell, CohortTable, ColumnGroup
from experiments.tables.rows import FULL_MODEL, Row, RowOptions, RowResult, select_rows

logger = logging.getLogger("dcmil_jax.experiments")

_PAPER_COHORTS = ("COAD", "LIHC", "BLCA")
_PAPER_NOTE = (
    "Columns marked (paper) are those of Tu et al. (2022), on their own patients and folds. Their "
    "AUC counts only patients of known label."
)
_PANEL_FILES = ("kaplan_meier.png", "kaplan_meier.pdf", "roc.png", "roc.pdf")
_SINGLE_COHORT_FLAGS = ("clinical", "features", "slides", "tiles", "splits")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(RowOptions):
    cohorts: Annotated[tuple[Path, ...], f"{COHORTS_HELP} A splits.csv there sets the folds."] = ()
    cohort_name: Annotated[
        str | None, "The heading of this cohort's columns. Default: from --where or --clinical."
    ] = None
    paper_cohort: Annotated[
        tuple[Literal["COAD", "LIHC", "BLCA"], ...], "Cohorts whose results in the paper to show."
    ] = ()
    panels: Annotated[bool, "Draw the Kaplan-Meier and ROC panels."] = True
    reports: Annotated[bool, "Also write each row's report, heatmaps and model."] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperTable:
    name: str
    title: str
    rows: Sequence[Row]
    paper_results: Mapping[str, str]
    """By row name: for COAD, LIHC and BLCA, the paper's C-index and, if it has one, its AUC."""

    def run_script(self) -> None:
        description = f"{self.title}.\nRows: {', '.join(row.name for row in self.rows)}"
        script.run_script(self.create_table, TableOptions, description)

    def create_table(self, **arguments: Any) -> CohortTable | None:
        """Trains each cohort's unfinished rows, and adds its columns to the table in `out/<name>`.

        Only the primary process returns the table.
        """
        from dcmil_jax.commands.command_inputs import read_clinical
        from dcmil_jax.commands.run import get_study_outputs

        options, shared_flags = script.parse_options(arguments, TableOptions)
        # The rows and all clinical tables are validated before any slow work.
        select_rows(self.rows, options.rows)
        studies = []
        for flags in _list_cohort_flags(shared_flags, options):
            settings = create_settings("run", flags)
            studies.append((flags, settings, read_clinical(settings)))
        table = None
        for flags, settings, cohort in studies:
            with open_session(settings, get_study_outputs(settings)):
                table = self._add_cohort(flags, settings, cohort, options)
        return table

    def get_paper_results(self, row_name: str, cohort: str) -> dict[str, str]:
        """Returns the paper's values by metric key. A row that the paper lacks has none."""
        values = self.paper_results.get(row_name, "").split()
        metric_count = len(values) // len(_PAPER_COHORTS)
        start = _PAPER_COHORTS.index(cohort) * metric_count
        return dict(zip(METRIC_LABELS, values[start : start + metric_count], strict=False))

    def _add_cohort(
        self, flags: Mapping[str, Any], settings: Settings, cohort: Cohort, options: TableOptions
    ) -> CohortTable | None:
        from experiments.tables.training import train_rows

        directory = table_directory = settings.paths.out
        name = options.cohort_name or cohorts.create_default_name(settings)
        if distributed.is_primary_process():
            table_directory = reserve_secondary_path(self.name, directory, self.name)
            directory, name = cohorts.select_cohort_directory(
                table_directory,
                name,
                cohort,
                is_name_explicit=bool(options.cohort_name),
                is_alone=not options.cohorts,
            )
        directory = Path(distributed.all_gather_json(str(directory))[0])
        logger.info("Cohort %s, in %s", name, directory)
        results, skip_reasons = train_rows(self.rows, flags, options, directory, options.reports)
        if not distributed.is_primary_process():
            return None
        _remove_stale_outputs(directory, results)
        stored = cohorts.read_cohort_results(table_directory)
        next_index = 1 + max((item.column_index for item in stored.values()), default=-1)
        records = self._create_records(results, skip_reasons, settings.cohort.horizon_days)
        result = next(iter(results.values()), None)
        stored[directory] = CohortResults(
            name=name,
            column_index=stored[directory].column_index if directory in stored else next_index,
            endpoint=cohort.endpoint,
            descriptions=captions.describe_cohort(result, cohort, settings, options)
            if result
            else {},
            notes=captions.create_notes(records, settings, options),
            records=records,
        )
        stored[directory].write_file(directory)
        table = self._format_table(list(stored.values()), options.paper_cohort)
        table.write_files(table_directory)
        if options.panels:
            from experiments.tables.panels import write_panels

            labeled_results = {r.label: results[r.name] for r in self.rows if r.name in results}
            write_panels(directory, labeled_results, cohort, settings.cohort)
        return table

    def _create_records(
        self, results: Mapping[str, RowResult], skip_reasons: Mapping[str, str], horizon_days: float
    ) -> list[dict[str, Any]]:
        is_optimistic = any(result.is_optimistic for result in results.values())
        warning = OPTIMISTIC_WARNING if is_optimistic else ""
        full_result, records = results.get(FULL_MODEL.name), []
        previous_results = {FULL_MODEL.label: full_result} if full_result else {}
        for row in self.rows:
            record = {"row": row.name, "label": row.label}
            if result := results.get(row.name):
                reference = None if row is FULL_MODEL else full_result
                record |= _compute_statistics(result, reference, horizon_days)
                record |= {"digest": result.digest}
                note = "" if row is FULL_MODEL else _describe_duplicate(result, previous_results)
                previous_results[row.label] = result
            elif row.name in skip_reasons:
                note = f"not applicable: {skip_reasons[row.name]}"
            else:
                note = captions.NOT_RUN_NOTE
            records.append(record | {"note": note, "warning": warning})
        return records

    def _format_table(
        self, cohort_results: Sequence[CohortResults], paper_cohorts: Sequence[str]
    ) -> CohortTable:
        trained_cohorts = [cohort for cohort in cohort_results if cohort.descriptions]
        groups = list(map(_create_cohort_group, trained_cohorts))
        names = {name for group in groups for name in group.cells["c_index"]}
        sentences = ["Mean ± SD over test folds, with the best of each column in bold."]
        if len(groups) > 1:
            groups.append(_average_groups(groups))
            sentences.append(f"{groups[-1].name} is the mean of the cohorts.")
        csv_table = pd.DataFrame(
            {"cohort": cohort.name} | record
            for cohort in cohort_results
            for record in cohort.records
        )
        for cohort_name in dict.fromkeys(paper_cohorts):
            values = {
                name: self.get_paper_results(name, cohort_name) for name in self.paper_results
            }
            cells = {}
            for key, texts in pd.DataFrame.from_dict(values, "index").items():
                csv_table[f"paper_{cohort_name}_{key}"] = csv_table["row"].map(texts)
                cells[key] = {k: Cell(*map(float, text.split("±"))) for k, text in texts.items()}
            groups.append(ColumnGroup(f"{cohort_name} (paper)", cells, marks_best=False))
            names |= values.keys()
        return CohortTable(
            name=self.name,
            title=self.title,
            caption=" ".join(sentences + captions.format_descriptions(trained_cohorts)),
            notes=captions.format_notes(trained_cohorts or cohort_results)
            + [_PAPER_NOTE] * bool(paper_cohorts),
            labels={row.name: row.label for row in self.rows if row.name in names},
            groups=groups,
            csv_table=_move_columns_last(csv_table, ("paper_", "note", "warning")),
        )


def _list_cohort_flags(flags: Mapping[str, Any], options: TableOptions) -> list[dict[str, Any]]:
    """Returns the flags of `dcmil run` for each cohort."""
    if not options.cohorts:
        return [dict(flags)]
    conflicts = [name for name in _SINGLE_COHORT_FLAGS if flags.get(name) is not None]
    if conflicts := conflicts + ["cohort_name"] * bool(options.cohort_name):
        raise InputError(f"Each directory of --cohorts sets its own --{conflicts[0]}. Drop it.")
    cohort_flags = []
    for paths in cohorts.find_cohorts(options.cohorts).values():
        splits_path = paths["clinical"].with_name("splits.csv")
        cohort_flags.append(
            {**flags, **paths, "splits": splits_path if splits_path.exists() else None}
        )
    return cohort_flags


def _create_cohort_group(cohort: CohortResults) -> ColumnGroup:
    cells = {
        key: {
            record["row"]: Cell(record[key], record[f"{key}_std"])
            for record in cohort.records
            if record.get(key) is not None
        }
        for key in METRIC_LABELS
    }
    return ColumnGroup(cohort.name, cells)


def _average_groups(groups: Sequence[ColumnGroup]) -> ColumnGroup:
    """Only a row with a value in every cohort has a mean."""
    cells = {
        key: {
            name: Cell(statistics.fmean(group.cells[key][name].mean for group in groups))
            for name in groups[0].cells[key]
            if all(name in group.cells[key] for group in groups)
        }
        for key in METRIC_LABELS
    }
    return ColumnGroup("Overall", cells)


def _remove_stale_outputs(directory: Path, results: Mapping[str, RowResult]) -> None:
    """Deletes the panels, and the rows that were trained with other flags or inputs."""
    for name in _PANEL_FILES:
        (directory / name).unlink(missing_ok=True)
    for row_directory in list(directory.glob("rows/*/")):
        if row_directory.name not in results:
            shutil.rmtree(row_directory)


def _compute_statistics(
    result: RowResult, reference: RowResult | None, horizon_days: float
) -> dict[str, Any]:
    """Returns the CSV columns of the metrics and their paired differences."""
    metrics = {metric.key: metric for metric in METRICS}
    folds = ScoredFolds.from_predictions(result.fold_predictions, result.patients)
    columns: dict[str, Any] = {}
    for key in (*METRIC_LABELS, "auc_known_labels"):
        columns |= formats.create_csv_columns(
            key, metrics[key].summarize_folds(folds, horizon_days)
        )
    if reference is None:
        return columns

    def compute_metric(key: str, test_rows: pd.DataFrame) -> Any:
        return metrics[key].compute(test_rows, horizon_days)

    for key in METRIC_LABELS:
        difference = paired_difference(
            result.fold_predictions,
            reference.fold_predictions,
            result.patients,
            functools.partial(compute_metric, key),
        )
        columns |= formats.create_csv_columns(f"{key}_difference", difference)
    return columns


def _describe_duplicate(result: RowResult, results_by_label: Mapping[str, RowResult]) -> str:
    """Names the first of `results_by_label` that has the same model or the same risks, if any."""
    for label, other_result in results_by_label.items():
        if other_result.key == result.key:
            return f"the same model as {label}"
        if other_result.digest == result.digest:
            return f"the same risks as {label}, so its setting had no effect on this input"
    return ""


def _move_columns_last(table: pd.DataFrame, prefixes: Sequence[str]) -> pd.DataFrame:
    """Moves the columns that start with one of `prefixes` to the end, in that order."""
    last_names = [name for prefix in prefixes for name in table if name.startswith(prefix)]
    return table[[*table.columns.drop(last_names), *last_names]]
