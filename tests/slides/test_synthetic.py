import numpy as np
import openslide
import pandas as pd
import pytest

from dcmil_jax.slides.synthetic import write_demo_cohort
from tests.slides.fixtures import decode_jpeg, read_tiles


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_demo_cohort(directory, patient_count=12, seed=3)
    return directory


def test_same_seed_writes_identical_files(cohort_directory, tmp_path):
    def read_files(directory):
        return {path.name: path.read_bytes() for path in directory.rglob("*.*")}

    write_demo_cohort(tmp_path, patient_count=12, seed=3)
    assert read_files(tmp_path) == read_files(cohort_directory)


def test_slides_are_aperio_pyramids_at_two_resolutions(cohort_directory):
    clinical_table = pd.read_csv(cohort_directory / "clinical.csv")
    assert (len(clinical_table), clinical_table["patient_id"].nunique()) == (13, 12)
    recorded_mpps = set()
    for slide_id in clinical_table["slide_id"]:
        with openslide.OpenSlide(cohort_directory / f"slides/{slide_id}.svs") as slide:
            assert (slide.properties["openslide.vendor"], slide.level_count) == ("aperio", 2)
            recorded_mpps.add(slide.properties["aperio.MPP"])
    assert recorded_mpps == {"0.5", "0.25"}


def test_log_hazard_correlates_with_dark_pixel_fraction(cohort_directory):
    truth_table = pd.read_csv(cohort_directory / "truth.csv")
    dark_fractions = []
    for patient_id in truth_table["patient_id"]:
        tiles = read_tiles(cohort_directory / f"slides/{patient_id}.svs")
        assert 40 <= len(tiles) <= 62
        images = np.stack([decode_jpeg(jpegs[-1]) for jpegs in tiles.values()])
        dark_fractions.append(np.mean(images[..., 0] < 130))
    assert np.corrcoef(dark_fractions, truth_table["log_hazard"])[0, 1] > 0.95
