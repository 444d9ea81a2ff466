"""Rotated validation splits, so that a fold's ensemble trains on all of its non-test patients."""

import operator

import jax
import numpy as np

from dcmil_jax.clinical.splits import has_comparable_pair
from dcmil_jax.survival.interface import LabeledBags

_TRAINING_PART_COUNT = 3


def select_patients(patients: LabeledBags, indices: np.ndarray) -> LabeledBags:
    """Indexes the bag indices and the outcomes of `patients` with integers or a mask."""
    return jax.tree.map(operator.itemgetter(indices), patients)


def rotate_splits(
    train: LabeledBags, validation: LabeledBags, rotation_count: int
) -> list[tuple[LabeledBags, LabeledBags]]:
    """Returns up to `rotation_count` (train, validation) splits, starting with the given one.

    Each further split validates on one third of `train`, stratified by outcome, and trains on all
    other patients, including `validation`. A split is omitted if its validation patients have no
    comparable pair, because their C-index would be undefined.
    """
    patients = jax.tree.map(lambda *arrays: np.concatenate(arrays), train, validation)
    rotation_indices = np.zeros(len(patients.bag_indices), int)
    time, event, _, strata = jax.tree.map(np.asarray, train.outcomes)
    sorted_indices = np.lexsort([key for key in (time, ~event, strata) if key is not None])
    rotation_indices[sorted_indices] = 1 + np.arange(len(sorted_indices)) % _TRAINING_PART_COUNT
    splits = [(train, validation)]
    for rotation_index in range(1, rotation_count):
        is_validation = rotation_indices == rotation_index
        held_out = select_patients(patients, is_validation)
        time, event, _, strata = jax.tree.map(np.asarray, held_out.outcomes)
        if has_comparable_pair(time, event, strata):
            splits.append((select_patients(patients, ~is_validation), held_out))
    return splits


def split_training_patients(train: LabeledBags) -> list[tuple[LabeledBags, LabeledBags]]:
    """Returns the (train, validation) splits of a 3-fold cross-validation within `train`."""
    no_patients = select_patients(train, np.zeros(0, int))
    return rotate_splits(train, no_patients, 1 + _TRAINING_PART_COUNT)[1:]
