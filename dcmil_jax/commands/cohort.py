"""`dcmil cohort`: reads the outcomes, draws the folds and shows how the table was interpreted."""

import dataclasses
from pathlib import Path

import pandas as pd

from dcmil_jax.clinical.cohort import read_cohort, summarize_exclusions, write_cohort
from dcmil_jax.clinical.splits import create_split_table
from dcmil_jax.commands.output_directory import stage_outputs
from dcmil_jax.commands.provenance import create_config
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.cohort_splits import split_patients
from dcmil_jax.runtime import files


@dataclasses.dataclass(frozen=True)
class CohortResult:
    out: Path
    """The output directory."""
    patients: pd.DataFrame
    excluded: pd.DataFrame
    splits: pd.DataFrame | None
    """None if the cohort is too small for the default folds."""
    summary: str

    def __str__(self) -> str:
        return f"{self.summary}\nWritten:  {self.out}"


@define_command
def cohort(settings: Settings) -> CohortResult:
    """Writes cohort.csv, excluded.csv, splits.csv and config.json for the table `clinical`."""
    with open_session(settings, ("config.json", "excluded.csv", "cohort.csv", "splits.csv")):
        directory = settings.paths.out
        parsed_cohort = read_cohort(settings.paths.clinical, settings.cohort)
        patients, excluded, split_table = parsed_cohort.patients, parsed_cohort.excluded, None
        try:
            folds, unassigned = split_patients(patients, settings.split, parsed_cohort)
        except InputError as error:
            if settings.explicit_flags & vars(settings.split).keys():
                raise
            fold_summary = f"none, so there is no splits.csv. {error}"
        else:
            patients = patients[~patients["patient_id"].isin(unassigned["patient_id"])]
            excluded = pd.concat([excluded, unassigned], ignore_index=True)
            split_table = create_split_table(folds)
            fold_summary = f"{len(folds)}, over {len(patients):,} patients"
            if len(unassigned):
                fold_summary += f" ({summarize_exclusions(unassigned)})"
            if settings.split.protocol == "paper":
                fold_summary += "; epochs are selected on the reported fold, which is optimistic"
        with stage_outputs(directory, ["splits.csv"]) as staging_directory:
            if split_table is not None:
                files.write_csv(staging_directory / "splits.csv", split_table)
            write_cohort(staging_directory, patients, excluded)
            files.write_json(staging_directory / "config.json", create_config(settings))
    summary = f"{parsed_cohort.summary}\nFolds:    {fold_summary}"
    return CohortResult(directory, patients.reset_index(drop=True), excluded, split_table, summary)
