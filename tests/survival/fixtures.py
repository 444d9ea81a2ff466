"""A synthetic cohort in which the fraction of one tile type determines the hazard."""

import dataclasses

import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.config import RuntimeConfig, SurvivalTrainingConfig
from dcmil_jax.models import Outcomes
from dcmil_jax.survival.interface import LabeledBags, TrainingRun
from dcmil_jax.survival.rotations import rotate_splits, select_patients

PATIENT_COUNT, FEATURE_DIM = 96, 6
TRAIN, VALIDATION, TEST = np.split(np.arange(PATIENT_COUNT), [48, 64])
HYPERPARAMETERS = SurvivalTrainingConfig(epochs=4, learning_rate=2e-3, sub_bag_size=0)


def generate_cohort():
    """Returns each patient's features and coordinates, and the outcomes. Bag 0 has one tile."""
    rng = np.random.default_rng(0)
    fractions, features, coordinates = rng.uniform(size=PATIENT_COUNT), [], []
    for patient_index, fraction in enumerate(fractions):
        tile_count = rng.integers(10, 16) if patient_index else 1
        bag = rng.normal(size=(tile_count, FEATURE_DIM))
        bag[: round(fraction * tile_count), :3] += 3
        features.append(bag.astype(np.float32))
        coordinates.append(256 * np.stack(np.divmod(rng.permutation(16)[:tile_count], 4), 1))
    time = 2000 * np.exp(-3 * fractions + 0.2 * rng.normal(size=PATIENT_COUNT))
    event = rng.uniform(size=PATIENT_COUNT) < 0.8
    label = np.where(event, time < 500, -1).astype(np.int32)
    return features, coordinates, Outcomes(time.astype(np.float32), event, label)


FEATURES, COORDINATES, OUTCOMES = generate_cohort()
PATIENTS = LabeledBags(np.arange(PATIENT_COUNT), OUTCOMES)


def create_bags(features=FEATURES, coordinates=COORDINATES, **runtime):
    return BagDataset.from_arrays(features, RuntimeConfig(threads=1, **runtime), coordinates)


def create_runs(count, train=TRAIN, validation=VALIDATION, group_key="fold 0", **hyperparameters):
    """Returns one run for each of the first `count` rotations."""
    splits = rotate_splits(*(select_patients(PATIENTS, i) for i in (train, validation)), count)
    return [
        TrainingRun(
            train=train_split,
            validation=validation_split,
            seed=2**31 + rotation_index,
            hyperparameters=dataclasses.replace(HYPERPARAMETERS, **hyperparameters),
            group_key=group_key,
        )
        for rotation_index, (train_split, validation_split) in enumerate(splits)
    ]
