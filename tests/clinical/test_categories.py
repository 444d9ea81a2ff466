import numpy as np
import pandas as pd
import pytest

from dcmil_jax.clinical.categories import match_levels, merge_levels
from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

COLUMNS = pd.DataFrame({"stage": ["Stage I", "Stage II", "Stage IV"], "grade": [1, 3, np.nan]})


def test_stages_and_numbers_are_merged():
    actual = merge_levels(COLUMNS, ["stage=I|II", "stage=III|IV", "grade=2|3"]).fillna("")
    assert actual.to_numpy().tolist() == [["I|II", "1"], ["I|II", "2|3"], ["III|IV", ""]]


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        (["stage=I"], "not of the form"),
        (["sex=f|m"], "not of the form"),
        (["stage=I|II", "stage=II|IV"], "repeats a level"),
    ],
)
def test_invalid_merge_is_rejected(clauses, message):
    with pytest.raises(InputError, match=message):
        merge_levels(COLUMNS, clauses)


def test_merge_that_matches_no_patient_warns(caplog):
    merge_levels(COLUMNS, ["grade=7|8"])
    assert "matches no patient" in caplog.text


def test_other_spellings_match_and_ambiguous_ones_do_not():
    values = pd.Series(["IIA", "stage iv", "II|2", "II|III", "X"])
    actual = match_levels(values, ["Stage II", "III|IV"])
    assert list(actual) == ["Stage II", "III|IV", "Stage II", "II|III", "X"]


def test_categorical_column_may_hold_numbers_or_mix_them_with_text():
    table = pd.DataFrame({"patient_id": list("abcd"), "grade": [1, 2, 3, 3]})
    table["dose"] = ["10", "20", "30", "other"]
    names = ["grade", "dose"]
    cohort = read_cohort(
        table, CohortConfig(), names, categorical_columns=names, requires_outcomes=False
    )
    assert not cohort.has_outcomes
    assert cohort.columns.to_numpy().tolist() == table[names].astype(str).to_numpy().tolist()
