import pytest

from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.config import CohortConfig


@pytest.fixture
def parse_cohort(tmp_path):
    """A function that writes the text of a table to clinical.csv, and reads its cohort."""

    def parse_text(text, extra_columns=(), **flags):
        path = tmp_path / "clinical.csv"
        path.write_bytes(text.encode())
        return read_cohort(path, CohortConfig(**flags), extra_columns)

    return parse_text


def get_outcomes(cohort):
    return {row.patient_id: (row.time_days, row.event) for row in cohort.patients.itertuples()}
