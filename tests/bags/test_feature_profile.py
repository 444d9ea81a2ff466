import types

import numpy as np
import pytest

from dcmil_jax import InputError
from dcmil_jax.bags.feature_profile import FeatureProfile, compute_min_bag_size

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FEATURE_DIM = 96
LOADINGS = np.random.default_rng(0).normal(size=(8, FEATURE_DIM)) / np.sqrt(8)
OFFSETS = np.random.default_rng(1).normal(size=FEATURE_DIM)
PERMUTATION = np.random.default_rng(2).permutation(FEATURE_DIM)


def generate_slides(slide_count, seed, instance_count=16):
    """Returns low-rank features with a random effect a slide, and a standard deviation near 1."""
    rng = np.random.default_rng(seed)
    shape = (slide_count, instance_count)
    factors = rng.normal(size=(*shape, 8)) + rng.normal(0, 0.5, (slide_count, 1, 8))
    noise = rng.normal(0, 0.2, (*shape, FEATURE_DIM))
    return (factors @ LOADINGS + OFFSETS + noise).astype(np.float32)


def fit_profile(slides):
    patients = [
        [types.SimpleNamespace(instance_count=len(rows), feature_dim=rows.shape[1], rows=rows)]
        for rows in slides
    ]
    return FeatureProfile.from_patients(patients, 2, read_file=lambda file: file.rows.copy())


def normalize_l2(features):
    return features / np.linalg.norm(features, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def profile():
    return fit_profile(generate_slides(20, seed=3))


@pytest.mark.parametrize("instance_count", [1, 2, 16, 700])
def test_slides_of_the_same_extractor_pass(profile, instance_count):
    slides = generate_slides(30, seed=4, instance_count=instance_count)
    assert not any(map(profile.diagnose_features, slides.astype(np.float16)))


def test_shift_of_three_standard_deviations_passes(profile):
    shifts = np.random.default_rng(5).normal(0, 3, (30, 1, FEATURE_DIM))
    assert not any(map(profile.diagnose_features, generate_slides(30, seed=4) + shifts))


@pytest.mark.parametrize(
    ("transform", "expected_text"),
    [
        (lambda slides: slides[..., PERMUTATION], "another extractor or column order"),
        (lambda slides: np.random.default_rng(6).normal(0, 1.4, slides.shape), "another extractor"),
        (normalize_l2, "only these features are L2-normalized"),
        (lambda slides: slides * 5, "another scale"),
        (lambda slides: slides / 5, "another scale"),
        (np.zeros_like, "another scale"),
        (lambda slides: slides[..., :5], "5 columns"),
    ],
)
def test_clear_mismatch_is_diagnosed(profile, transform, expected_text):
    for slide in transform(generate_slides(30, seed=4)):
        assert expected_text in profile.diagnose_features(slide)


@pytest.mark.parametrize("value", [np.finfo(np.float32).max, -1e4, np.inf, np.nan])
def test_extreme_row_is_diagnosed_without_overflow(profile, value):
    for instance_count in (2, 2000):
        (slide,) = generate_slides(1, seed=4, instance_count=instance_count)
        slide[1] = value
        assert f"1 of {instance_count} rows (first: row 1," in profile.diagnose_features(slide)


def test_extreme_training_row_does_not_affect_the_checks():
    slides = generate_slides(20, seed=3)
    slides[7, 0] = np.finfo(np.float32).max
    profile = fit_profile(slides)
    test_slides = generate_slides(30, seed=4)
    assert not any(map(profile.diagnose_features, test_slides))
    assert all(map(profile.diagnose_features, [slides[7], *test_slides[..., PERMUTATION]]))


@pytest.mark.parametrize("patient_count", [1, 20, 40])
@pytest.mark.parametrize("shape", [(16, 32), (1, 32), (16, 128)])
def test_independent_gaussian_features_pass(patient_count, shape):
    slides = np.random.default_rng(0).normal(size=(patient_count + 200, *shape))
    assert not any(map(fit_profile(slides[:patient_count]).diagnose_features, slides))


def test_independent_columns_are_checked_by_their_means_and_scale():
    slides = np.random.default_rng(0).normal(size=(60, 16, 32)) + np.arange(32) / 4
    profile = fit_profile(slides[:30])
    assert not any(map(profile.diagnose_features, slides))
    assert all(map(profile.diagnose_features, slides[..., ::-1]))
    assert all(map(profile.diagnose_features, normalize_l2(slides)))
    reason = fit_profile(normalize_l2(slides)).diagnose_features(slides[0])
    assert "only the training features are L2-normalized" in reason


@pytest.mark.parametrize("feature_dim", [6, 12, 24])
def test_narrow_relu_features_with_constant_columns_pass_after_a_shift(feature_dim):
    activations = generate_slides(120, seed=3)[..., :feature_dim]
    activations[20:] += np.random.default_rng(5).normal(0, 3, (100, 1, feature_dim))
    activations[:20, :, ::3] = 0
    slides = np.maximum(activations, 0)
    assert not any(map(fit_profile(slides[:20]).diagnose_features, slides))


@pytest.mark.parametrize(
    ("bag_sizes", "expected"),
    [
        ([200, 400, 900], 40),
        ([60, 400, 900], 15),
        ([3, 400, 900], 2),
        ([1, 400, 900], 1),
        ([16, 16], 2),
        ([3, 20, 40], 1),
    ],
)
def test_min_bag_size_is_far_below_every_training_bag(bag_sizes, expected):
    assert compute_min_bag_size(bag_sizes) == expected


def test_cohort_without_instances_is_rejected():
    with pytest.raises(InputError, match="None of the 1 patients"):
        fit_profile([np.ones((0, 4))])


def test_arrays_round_trip_and_hold_only_aggregates(profile):
    arrays = profile.to_arrays()
    assert all(array.size and array.dtype.kind in "fib" for array in arrays.values())
    assert sum(array.size for array in arrays.values()) < 26 * FEATURE_DIM
    restored_profile = FeatureProfile.from_arrays(arrays)
    (slide,) = generate_slides(1, seed=4)
    for features in (slide, slide[:, PERMUTATION], slide * 100):
        assert restored_profile.diagnose_features(features) == profile.diagnose_features(features)
