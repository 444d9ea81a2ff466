"""`dcmil cohort`. tests/clinical tests the parsing and the folds."""

import pytest

import dcmil_jax
from tests.evaluation.fixtures import create_patients

PATIENTS = create_patients(100)[["patient_id", "time_days", "event"]]


def test_output_files_are_valid_inputs_and_reproduce_themselves(tmp_path):
    table = PATIENTS.copy()
    table.loc[:5, "patient_id"] = ["=1+1", "'-x", "NA", "1e3", "<b>x</b>", "#4"]
    # The reader removes one leading quote, which escapes a formula.
    table.replace("'-x", "''-x").to_csv(tmp_path / "clinical.csv", index=False)
    result = dcmil_jax.cohort(clinical=tmp_path / "clinical.csv", out=tmp_path / "first")
    second_result = dcmil_jax.cohort(
        clinical=result.out / "cohort.csv",
        splits=result.out / "splits.csv",
        out=tmp_path / "second",
    )
    for name in ("cohort.csv", "splits.csv", "excluded.csv"):
        assert (second_result.out / name).read_text() == (result.out / name).read_text()
    assert set(result.patients["patient_id"]) == set(table["patient_id"])
    assert (result.out / "cohort.csv").read_text().startswith("patient_id,time_days,event,label\n")
    assert f"100 usable, {table['event'].sum()} events" in str(result)


def test_cohort_too_small_for_the_default_folds_is_written_without_splits(tmp_path):
    dcmil_jax.cohort(clinical=PATIENTS, out=tmp_path)  # Leaves a splits.csv that becomes stale.
    result = dcmil_jax.cohort(clinical=PATIENTS.head(3), out=tmp_path)
    assert result.splits is None
    assert "no splits.csv" in str(result)
    output_names = {path.name for path in tmp_path.glob("[!.]*")}
    assert output_names == {"cohort.csv", "excluded.csv", "config.json"}


def test_cohort_too_small_for_explicit_folds_is_rejected(tmp_path):
    with pytest.raises(dcmil_jax.InputError, match="Too few events"):
        dcmil_jax.cohort(clinical=PATIENTS.head(3), folds=2, out=tmp_path)


def test_patients_missing_from_the_splits_are_excluded(tmp_path):
    dcmil_jax.cohort(clinical=PATIENTS[1:], out=tmp_path / "subset")
    result = dcmil_jax.cohort(
        clinical=PATIENTS, splits=tmp_path / "subset" / "splits.csv", out=tmp_path / "out"
    )
    assert result.excluded["patient_id"].tolist() == ["p00000"]
    assert len(result.patients) == 99
    assert "5, over 99 patients" in str(result)
