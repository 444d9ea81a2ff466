"""Two public data sets that scikit-survival ships."""

import pandas as pd
import pytest
from sksurv.datasets import load_veterans_lung_cancer, load_whas500

from dcmil_jax.evaluation.survival_curves import compute_censoring_weights


def _create_rows(covariates, outcomes):
    event, time_days = (outcomes[name] for name in outcomes.dtype.names)
    patient_ids = covariates.index.map("p{:03}".format)
    rows = pd.DataFrame(covariates.assign(time_days=time_days, event=event, patient_id=patient_ids))
    return rows.assign(censoring_weight=compute_censoring_weights)


@pytest.fixture(scope="session")
def whas():
    """500 heart attack patients. With age as the risk, both risks and times have many ties."""
    rows = _create_rows(*load_whas500())
    return rows.assign(risk=rows["age"])


@pytest.fixture(scope="session")
def veterans():
    """137 lung cancer patients, with the negative Karnofsky score as the risk."""
    rows = _create_rows(*load_veterans_lung_cancer())
    return rows.assign(risk=-rows["Karnofsky_score"])
