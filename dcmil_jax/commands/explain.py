"""`dcmil explain`: heatmaps, a page that shows them, tile scores and files for QuPath."""

import dataclasses
import functools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dcmil_jax.clinical.cohort import create_exclusions, summarize_exclusions
from dcmil_jax.commands import command_inputs
from dcmil_jax.commands.output_directory import reserve_secondary_path
from dcmil_jax.commands.session import open_session, write_config
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.explained_patients import ExplainedPatient
from dcmil_jax.pipeline.explanation import SlideExplainer
from dcmil_jax.report.heatmaps.viewer import PAGE_NAME
from dcmil_jax.report.heatmaps.writer import write_explanation
from dcmil_jax.runtime import distributed, files
from dcmil_jax.slides.discovery import find_slides

_MAX_SUMMARY_LINES = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainResult:
    directory: Path
    slides: pd.DataFrame
    """The content of slides.csv: each slide's patient, folds and patient's risk."""
    excluded: pd.DataFrame
    gallery: Figure | None

    @property
    def viewer(self) -> Path:
        """The offline page of all slides in `directory`."""
        return self.directory / PAGE_NAME

    def tiles(self, slide_id: str) -> pd.DataFrame:
        """Returns one slide's tile scores."""
        table = pd.read_csv(self.directory / "tiles" / f"{slide_id}.csv")
        return table.assign(slide_id=slide_id)

    def __str__(self) -> str:
        lines = [f"Heatmaps of {len(self.slides)} slides: {self.directory}"]
        counts = self.slides.groupby(["basis", "folds"]).size()
        lines += [
            f"  {basis}, by fold {folds}: {count}" for (basis, folds), count in counts.items()
        ]
        if len(counts) > _MAX_SUMMARY_LINES:
            lines[_MAX_SUMMARY_LINES:] = ["  The other slides' folds are in slides.csv."]
        if len(self.excluded):
            lines.append(f"Excluded, wholly or in part: {summarize_exclusions(self.excluded)}")
        return "\n".join([*lines, f"Open in a browser: {self.viewer}"])


@define_command
def explain(settings: Settings) -> ExplainResult:
    """Writes `out/explain/`: heatmaps of `slides`, or of `features` with coordinates.

    A patient of the model's study is explained by the folds that held them out, and any other
    patient by the mean of all folds. With both inputs, the features' heatmaps are overlaid on the
    slides.
    """
    if not (settings.paths.slides or settings.paths.features):
        raise InputError("`explain` needs --slides, --features or both.")
    directory = settings.paths.out / "explain"
    with open_session(settings, (directory.name,)):
        if distributed.get_process_count() > 1:
            raise InputError("`explain` runs in one process. Drop --distributed and --coordinator.")
        explainer = SlideExplainer(
            model=command_inputs.load_model(settings),
            runtime=settings.runtime,
            scratch_directory=directory / ".scratch",
        )
        explainer.scratch_directory.mkdir(parents=True, exist_ok=True)
        try:
            result = _explain_slides(explainer, directory, settings)
        finally:
            shutil.rmtree(explainer.scratch_directory)
        excluded_path = reserve_secondary_path("explain", settings.paths.out, "excluded.csv")
        files.write_csv(excluded_path, result.excluded)
        write_config(settings)
        return result


def _explain_slides(
    explainer: SlideExplainer, directory: Path, settings: Settings
) -> ExplainResult:
    model = explainer.model
    slide_paths = find_slides(settings.paths.slides) if settings.paths.slides else None
    source, encoders = command_inputs.open_source(model, settings)
    all_slide_types = settings.cohort.all_slide_types or model.training_flags.get("all_slide_types")
    cohort_config = CohortConfig(all_slide_types=bool(all_slide_types))
    scored_slides = explainer.score_slides(
        source, encoders, cohort_config, settings.prediction.new_patients
    )
    table = explainer.create_slide_table(scored_slides)
    patient_by_slide = {
        slide_id: patient for patient in scored_slides.patients for slide_id in patient.slide_ids
    }

    # A patient's slides are consecutive in `table`, so one cache entry suffices.
    @functools.lru_cache(maxsize=1)
    def compute_patient_fractions(patient: ExplainedPatient) -> dict[str, np.ndarray]:
        return explainer.compute_soft_bag_fractions(patient, scored_slides.features)

    has_saliency = bool(explainer.load_scores(table["slide_id"].iloc[0]).saliency)
    gallery, notes = write_explanation(
        directory,
        table,
        explainer.load_scores,
        lambda slide_id: compute_patient_fractions(patient_by_slide[slide_id]).get(slide_id),
        model.encoders.tile_spec.names if model.encoders and has_saliency else (),
        slide_paths,
        settings.slide,
        model.checkpoint_name,
    )
    unmatched_ids = set(slide_paths or ()) - set(source.slide_ids)
    exclusions = [
        *scored_slides.exclusions,
        *((patient_by_slide[slide_id].patient_id, slide_id, note) for slide_id, note in notes),
        *(("", slide_id, "no feature file of this name") for slide_id in unmatched_ids),
    ]
    return ExplainResult(
        directory=directory,
        slides=table.drop(columns="title"),
        excluded=create_exclusions(sorted(exclusions)),
        gallery=gallery,
    )
