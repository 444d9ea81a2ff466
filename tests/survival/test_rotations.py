import numpy as np

from dcmil_jax.models import Outcomes
from dcmil_jax.survival.interface import LabeledBags
from dcmil_jax.survival.rotations import rotate_splits


def create_split(event_indices):
    """Returns nine training and three validation patients, whose time is 10 x their bag index."""
    return [
        LabeledBags(indices, Outcomes(10.0 * indices, np.isin(indices, event_indices), 0 * indices))
        for indices in (np.arange(3, 12), np.arange(3))
    ]


def test_each_patient_validates_once_and_trains_in_other_rotations():
    splits = rotate_splits(*create_split([0, 3, 4, 5]), 4)
    validation_indices = [validation.bag_indices for _, validation in splits]
    assert len(splits) == 4
    assert list(validation_indices[0]) == [0, 1, 2]
    assert sorted(np.concatenate(validation_indices)) == list(range(12))
    for train, validation in splits:
        assert sorted([*train.bag_indices, *validation.bag_indices]) == list(range(12))
        assert validation.outcomes.event.sum() == 1
        for patients in (train, validation):
            np.testing.assert_array_equal(patients.outcomes.time, 10 * patients.bag_indices)


def test_split_without_comparable_pair_is_omitted():
    splits = rotate_splits(*create_split([0, 3, 11]), 4)
    assert [validation.outcomes.event.sum() for _, validation in splits] == [1, 1]


def test_rotation_count_of_one_returns_given_split():
    assert len(rotate_splits(*create_split([0, 3, 4, 5]), 1)) == 1
