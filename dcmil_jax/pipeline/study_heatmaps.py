"""Scores the slides that a study's report shows, from the tile store."""

import string

import pandas as pd

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.encoders.interface import ExplainableEncoder
from dcmil_jax.pipeline.explained_patients import assign_folds
from dcmil_jax.pipeline.feature_extraction import EncodedSlide, encode_slides
from dcmil_jax.pipeline.instance_scores import create_tile_scores
from dcmil_jax.pipeline.study import StudyInputs
from dcmil_jax.pipeline.trained_model import TrainedModel
from dcmil_jax.report.heatmaps.gallery import format_title, select_extreme_patients
from dcmil_jax.report.heatmaps.writer import HeatmapSlide


def score_extreme_slides(
    model: TrainedModel, inputs: StudyInputs, predictions: pd.DataFrame, runtime: RuntimeConfig
) -> list[HeatmapSlide]:
    """Scores the largest slide of each patient with the highest or the lowest risk.

    Returns an empty list unless the study's encoders can explain.
    """
    encoders = inputs.encoders
    if not inputs.tiles or not all(isinstance(e, ExplainableEncoder) for e in encoders.values()):
        return []
    heatmap_slides = []
    rows = select_extreme_patients(predictions).itertuples()
    # The report is shared, so its figures label the patients with letters.
    for letter, row in zip(string.ascii_uppercase, rows, strict=False):
        slide_ids = model.study_patients.slides_by_patient[row.patient_id]
        (patient,) = assign_folds(
            model.study_patients, {row.patient_id: slide_ids}, inputs.feature_sets, {}
        )
        slide = max((inputs.tiles.slides[slide_id] for slide_id in slide_ids), key=len)
        keys = [None] if None in encoders else patient.folds
        (encoded_slide,) = encode_slides(
            [encoders[key] for key in keys], [slide.stream_tiles()], runtime, should_explain=True
        )
        assert isinstance(encoded_slide, EncodedSlide)
        heatmap_slides.append(
            HeatmapSlide(
                stored_slide=slide,
                scores=create_tile_scores(encoded_slide),
                title=format_title(
                    f"Patient {letter}", row.risk, row.risk_group, patient.format_folds()
                ),
                is_high_risk=row.is_high_risk,
            )
        )
    return heatmap_slides
