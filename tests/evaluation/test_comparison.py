import numpy as np
import pytest

from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.comparison import StudyResults, compare_methods
from dcmil_jax.evaluation.headline import headline, paired_difference
from tests.evaluation.fixtures import create_fold_predictions, create_patients

PATIENTS = create_patients()
SIGNAL_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"])
AGE_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["age"])


def create_study(name, fold_predictions, patients=PATIENTS, is_optimistic=False):
    return StudyResults(name, fold_predictions, patients, 3.0, is_optimistic)


def compare_studies(studies):
    return compare_methods([[study] for study in studies])


def create_seeds(name, column, seed_count=3, fold_seed=None):
    """Each seed adds its own noise to the risks. `fold_seed` reassigns the folds."""
    patients = PATIENTS if fold_seed is None else PATIENTS.sample(frac=1, random_state=fold_seed)
    noise = np.random.default_rng(0).normal(0, patients[column].std(), (seed_count, len(patients)))
    return [
        create_study(f"{name}{seed}", create_fold_predictions(patients, patients[column] + values))
        for seed, values in enumerate(noise)
    ]


def compute_c_indices(studies):
    return [headline(study.fold_predictions, PATIENTS).mean for study in studies]


def test_each_study_is_compared_with_the_first():
    table, summary = compare_studies(
        [
            create_study("age", AGE_PREDICTIONS),
            create_study("signal", SIGNAL_PREDICTIONS, is_optimistic=True),
        ]
    )
    documented_columns = "run,reference,metric,value,reference_value,difference,low,high,p,note"
    assert ",".join(table).startswith(documented_columns)
    assert list(table["metric"]) == ["C-index", "3-year AUC"]
    row = table.iloc[0]
    expected = (
        headline(SIGNAL_PREDICTIONS, PATIENTS).mean - headline(AGE_PREDICTIONS, PATIENTS).mean
    )
    assert row["low"] < row["difference"] == pytest.approx(expected)
    assert row["value"] - row["reference_value"] == pytest.approx(expected)
    assert "optimistic" in row["note"]
    assert "signal minus age" in summary
    assert "signal is optimistic" in summary


def test_single_seeds_give_paired_difference_whatever_the_fold_indices():
    renumbered = SIGNAL_PREDICTIONS.assign(fold=3 - SIGNAL_PREDICTIONS["fold"])
    table, _ = compare_studies([create_study("a", AGE_PREDICTIONS), create_study("b", renumbered)])
    expected = paired_difference(SIGNAL_PREDICTIONS, AGE_PREDICTIONS, PATIENTS)
    actual = table.loc[0, ["low", "high", "p"]].tolist()
    assert actual == pytest.approx([expected.low, expected.high, expected.p])


def test_each_method_gets_its_mean_and_sd_over_seeds_and_one_test():
    reference, method = create_seeds("age", "age", 2), create_seeds("signal", "signal", 3)
    table, summary = compare_methods([reference, method])
    assert list(table["run"]) == ["signal0", "signal0"]
    for prefix, studies in {"": method, "reference_": reference}.items():
        values = compute_c_indices(studies)
        actual = [table.loc[0, prefix + name] for name in ("value", "seed_sd", "seed_count")]
        assert actual == pytest.approx([np.mean(values), np.std(values, ddof=1), len(values)])
    row = table.iloc[0]
    assert row["difference"] == pytest.approx(row["value"] - row["reference_value"])
    assert "3 seeds: signal0, signal1, signal2" in summary


def test_seeds_with_equal_risks_do_not_narrow_the_interval():
    studies = [create_study("age", AGE_PREDICTIONS), create_study("signal", SIGNAL_PREDICTIONS)]
    columns = ["low", "high", "p", "value_low"]
    table, _ = compare_methods([[study] * 10 for study in studies])
    np.testing.assert_allclose(table[columns], compare_studies(studies)[0][columns])


def test_one_method_has_no_reference():
    studies = create_seeds("signal", "signal")
    table, summary = compare_methods([studies])
    assert table.loc[0, "seed_sd"] == pytest.approx(np.std(compute_c_indices(studies), ddof=1))
    assert table[["reference", "difference", "p"]].isna().all(axis=None)
    assert "Paired" not in summary


def test_seeds_that_draw_other_folds_are_paired_by_their_folds():
    method = [create_seeds(f"{seed}_", "signal", 1, seed)[0] for seed in (1, 2)]
    table, _ = compare_methods([method, method[::-1]])
    assert table.loc[0, ["difference", "low", "high"]].tolist() == [0, 0, 0]
    assert table.loc[0, "value"] == pytest.approx(np.mean(compute_c_indices(method)))
    for methods in ([method, method[:1]], [method[:1], method]):
        with pytest.raises(InputError, match="No seed of 1_0 has the folds of 2_0"):
            compare_methods(methods)


def test_ensembles_of_different_sizes_are_comparable_on_one_external_cohort():
    studies = [
        create_study(str(size), create_fold_predictions(PATIENTS, PATIENTS["age"], size, 1, True))
        for size in (1, 3)
    ]
    table, summary = compare_studies(studies)
    assert list(table["difference"]) == [0, 0]
    assert "conditional" in summary


@pytest.mark.parametrize(
    ("fold_predictions", "patients", "message"),
    [
        (
            create_fold_predictions(PATIENTS[::-1], PATIENTS["signal"]),
            PATIENTS,
            "the same patients to different test folds",
        ),
        (SIGNAL_PREDICTIONS.query("patient_id != 'p00007'"), PATIENTS, "first: p00007"),
        (
            SIGNAL_PREDICTIONS,
            PATIENTS.assign(time_days=PATIENTS["time_days"] + 1),
            "outcomes of 120 patients",
        ),
        (
            SIGNAL_PREDICTIONS.assign(role="test"),
            PATIENTS,
            "an external cohort, but a has 3 folds",
        ),
    ],
)
def test_studies_that_cannot_be_paired_raise_input_error(fold_predictions, patients, message):
    studies = [create_study("a", AGE_PREDICTIONS), create_study("b", fold_predictions, patients)]
    with pytest.raises(InputError, match=f"b and a cannot be compared.*{message}"):
        compare_studies(studies)
