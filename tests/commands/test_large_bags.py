"""`run` on bags above `--max_bag_size`."""

import collections

import numpy as np

import dcmil_jax
from dcmil_jax.bags import dataset, feature_files
from tests.commands.fixtures import read_fold_risks, write_feature_cohort
from tests.survival.test_trainer import MODEL


def test_study_reads_files_four_times_and_reports_risks_of_whole_bags(
    tmp_path, monkeypatch, without_report
):
    read_counts, read = collections.Counter(), feature_files.FeatureFile.read

    def spy_on_read(file):
        read_counts[file.path] += 1
        return read(file)

    monkeypatch.setattr(feature_files.FeatureFile, "read", spy_on_read)
    monkeypatch.setattr(dataset, "_PARTITION_BYTES", 4000)
    flags = {"folds": 3, "epochs": 2, "rotations": 1, "sub_bag_size": 1, "max_bag_size": 2}
    inputs = write_feature_cohort(tmp_path)
    result = dcmil_jax.run(**inputs, **flags, model=MODEL, cache_gb=0, out=tmp_path / "out")
    assert len(read_counts) == 96 and set(read_counts.values()) == {4}

    # With one rotation, the validation patients' risks are also those of the saved model.
    model = dcmil_jax.load_model(result.out / "model", model=MODEL)
    bags = [np.load(path) for path in sorted(read_counts)]
    actual = read_fold_risks(result.out).unstack("fold")
    for fold in actual:
        np.testing.assert_allclose(actual[fold], model.predict_risks({fold: bags}), atol=1e-4)
