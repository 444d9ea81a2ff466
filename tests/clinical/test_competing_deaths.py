import pandas as pd
import pytest

from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

TABLE = pd.DataFrame(
    [("a", 1, 90, 1, 300), ("b", 0, 200, 1, 200), ("c", 0, 100, 1, 900), ("d", 0, 500, 0, 500)],
    columns=["patient_id", "pfi_event", "pfi_days", "os_event", "os_days"],
)


def test_competing_death_is_a_death_that_ends_the_follow_up_of_a_censored_patient():
    patients = read_cohort(TABLE, CohortConfig(endpoint="PFI")).patients
    assert list(patients["competing"]) == [False, True, False, False]
    assert "competing" not in read_cohort(TABLE, CohortConfig()).patients
    assert "competing" not in read_cohort(TABLE.iloc[:, :3], CohortConfig()).patients


def test_competing_value_names_a_censored_status():
    table = pd.DataFrame({"patient_id": list("abc"), "time_days": 9, "status": [0, 1, 2]})
    config = CohortConfig(event_value=("1",), competing_value=("2",))
    assert list(read_cohort(table, config).patients["competing"]) == [False, False, True]
    with pytest.raises(InputError, match="--competing_value=1 must be"):
        read_cohort(table, CohortConfig(event_value=("1",), competing_value=("1",)))
