import sys

import numpy as np
import pytest

import dcmil_jax
from dcmil_jax.slides.synthetic import write_demo_cohort, write_slide
from tests.commands.fixtures import FEATURE_FLAGS, SLIDE_FLAGS, write_feature_cohort


@pytest.fixture
def without_report(monkeypatch):
    """Blocks scikit-survival, so that a study stops after its predictions, which is faster."""
    monkeypatch.setitem(sys.modules, "sksurv", None)


@pytest.fixture(scope="session")
def feature_inputs(tmp_path_factory):
    return write_feature_cohort(tmp_path_factory.mktemp("features"))


@pytest.fixture(scope="session")
def feature_study(feature_inputs, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("feature_study")
    return dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, out=output_directory)


@pytest.fixture(scope="session")
def slide_inputs(tmp_path_factory):
    """24 patients, of whom the first has a blank slide and the second a corrupt one."""
    directory = tmp_path_factory.mktemp("slides")
    write_demo_cohort(directory, patient_count=24, seed=1, size=(384, 320))
    blank_path, corrupt_path, *_ = sorted((directory / "slides").iterdir())
    write_slide(blank_path, np.full((320, 384, 3), 244, np.uint8), 0.5)
    corrupt_path.write_bytes(b"not a slide")
    return {"clinical": directory / "clinical.csv", "slides": directory / "slides"}


@pytest.fixture(scope="session")
def slide_study(slide_inputs, tmp_path_factory):
    return dcmil_jax.run(**slide_inputs, **SLIDE_FLAGS, out=tmp_path_factory.mktemp("slide_study"))
