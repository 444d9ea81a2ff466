"""Scores of single tiles and instances, from the encoder or from the survival model."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.neighbors import KDTree

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.feature_files import FeatureFile
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.pipeline.feature_extraction import EncodedSlide
from dcmil_jax.pipeline.trained_model import TrainedModel
from dcmil_jax.report.heatmaps.tile_scores import TileScores, downsample_saliency

_INSTANCE_BATCH_SIZE = 512


def create_tile_scores(slide: EncodedSlide) -> TileScores:
    """Returns the encoder's scores. `risk` is NaN if the encoder cannot explain."""
    return TileScores(
        slide_id=slide.slide_id,
        xy=slide.coordinates,
        side=slide.tile_side_level0,
        risk=np.full(len(slide.coordinates), np.nan) if slide.logits is None else slide.logits,
        instance_indices=slide.instances[0].instance_indices,
        saliency=tuple(map(downsample_saliency, slide.saliency)),
    )


def read_tile_geometry(files: Sequence[FeatureFile]) -> TileScores:
    """Returns the tiles of one slide's feature files, with NaN for `risk`."""
    distinct_files = {file.path: file for file in files}.values()
    coordinates, *other_coordinates = (file.read_coordinates() for file in distinct_files)
    if coordinates is None:
        raise SlideError(
            "The feature file has no tile coordinates. Pass .h5 files with `coords`, as CLAM, "
            "TRIDENT and STAMP write them. If the model has an encoder, you can instead pass "
            "--slides without --features."
        )
    if not all(other and np.array_equal(other.xy, coordinates.xy) for other in other_coordinates):
        raise SlideError(
            "The folds' feature files have different `coords`. Encode the same tiles in each fold."
        )
    return TileScores(
        slide_id=files[0].slide_id,
        xy=coordinates.xy,
        side=coordinates.tile_side or _estimate_tile_side(coordinates.xy),
        unit=coordinates.unit,
        risk=np.full(len(coordinates.xy), np.nan),
        instance_indices=np.arange(len(coordinates.xy)),
    )


def _estimate_tile_side(xy: np.ndarray) -> float:
    """Returns the median distance between neighboring tiles."""
    positions = np.unique(xy, axis=0)
    if len(positions) < 2:
        raise SlideError("The feature file has one tile position and records no tile size.")
    distances, _ = KDTree(positions, metric="chebyshev").query(positions, k=2)
    return float(np.median(distances[:, 1]))


def predict_instance_risks(
    model: TrainedModel, files_by_fold: Mapping[int, FeatureFile], runtime: RuntimeConfig
) -> np.ndarray:
    """Returns each instance's risk as a single-instance bag, averaged over the folds."""
    runtime = dataclasses.replace(runtime, threads=1)  # The bags are already in memory.
    fold_risks: list[np.ndarray] = []
    for path in dict.fromkeys(file.path for file in files_by_fold.values()):
        folds = [fold for fold, file in files_by_fold.items() if file.path == path]
        instances, batch_risks = files_by_fold[folds[0]].read(), []
        for start in range(0, len(instances), _INSTANCE_BATCH_SIZE):
            # The last batch wraps around, so that all batches have one shape and compile once.
            batch = instances.take(start + np.arange(_INSTANCE_BATCH_SIZE), axis=0, mode="wrap")
            bags = BagDataset.from_arrays(list(batch[:, None]), runtime)
            batch_risks.append([model.predict_fold_risks(fold, bags) for fold in folds])
        fold_risks.extend(np.concatenate(batch_risks, axis=1)[:, : len(instances)])
    return np.mean(fold_risks, axis=0)


def compute_selection_fractions(
    model: TrainedModel, files_by_fold: Mapping[int, Sequence[FeatureFile]], runtime: RuntimeConfig
) -> list[np.ndarray] | None:
    """Returns the fraction of the folds' runs that select each instance for the soft bag.

    `files_by_fold` holds the slides of one patient, and the result has one array a slide. It is
    None if the model has no soft bag.
    """
    selection_masks = []
    for fold, files in files_by_fold.items():
        bags = BagDataset.from_slides([files], runtime)
        ensemble = model.get_trained_survival_model().ensembles[fold]
        for prediction in ensemble.predict_each(model.survival_models[fold], bags):
            if prediction.selected_instances is None:
                return None
            instance_indices = np.arange(bags.lengths[0])
            selection_masks.append(np.isin(instance_indices, prediction.selected_instances[0]))
    instance_counts = [file.instance_count for file in next(iter(files_by_fold.values()))]
    return np.split(np.mean(selection_masks, axis=0), np.cumsum(instance_counts)[:-1])
