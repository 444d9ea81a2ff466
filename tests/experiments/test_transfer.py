import dcmil_jax
from experiments import transfer
from tests.commands.fixtures import write_feature_cohort


def test_draws_are_scored_with_and_without_the_source(tmp_path):
    (tmp_path / "source").mkdir()
    source_inputs = write_feature_cohort(tmp_path / "source")
    source = dcmil_jax.run(**source_inputs, model="ridge", out=tmp_path / "source_study")
    (source.out / "model_patients.json").unlink()  # Both cohorts use the same ids.
    inputs = write_feature_cohort(tmp_path, seed=1)
    rows = transfer.measure_cohort(inputs, source.out, draw_count=2, patient_count=60, seed=0)
    assert rows["size"].tolist() == ["full", "60", "60"]
    assert (rows[["without", "started"]] > 0.6).all(axis=None)
    assert (rows["without"] != rows["started"]).any()
    assert rows["without"].is_unique
