"""`--start_from`: the transfer, the source's patients, and mismatched sources."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.pipeline.study_patients import StudyPatients
from tests.commands.fixtures import FEATURE_FLAGS, assert_publishable, write_feature_cohort

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "formats" / "v1"
FROZEN_FLAGS = FEATURE_FLAGS | {"learning_rate": 1e-9}


@pytest.fixture(scope="module")
def target_inputs(tmp_path_factory):
    """Other patients, with the ids q000 to q095."""
    inputs = write_feature_cohort(tmp_path_factory.mktemp("target"), seed=1)
    for path in list(inputs["features"].iterdir()):
        path.rename(path.with_stem(f"q{path.stem[1:]}"))
    table = pd.read_csv(inputs["clinical"])
    return inputs | {"clinical": table.assign(patient_id="q" + table["patient_id"].str[1:])}


@pytest.fixture(scope="module")
def started_study(feature_study, target_inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("started")
    return dcmil_jax.run(
        **target_inputs, **FROZEN_FLAGS, start_from=feature_study.out, out=directory
    )


def test_source_improves_networks_that_cannot_learn(
    started_study, feature_study, target_inputs, tmp_path, without_report
):
    assert "started from the weights of another study" in started_study.report.read_text()
    assert_publishable(started_study, ["p000", "q000", str(feature_study.out)])
    shutil.copytree(started_study.out, tmp_path, dirs_exist_ok=True)  # Its work is not reused.
    from_scratch = dcmil_jax.run(**target_inputs, **FROZEN_FLAGS, out=tmp_path).predictions
    signal = [np.load(path)[:, 0].mean() for path in sorted(target_inputs["features"].iterdir())]
    correlations = [
        np.corrcoef(t["risk"], signal)[0, 1] for t in (from_scratch, started_study.predictions)
    ]
    assert correlations[1] > max(0.4, correlations[0] + 0.3)


def test_ridge_is_shrunk_toward_its_source(feature_inputs, target_inputs, tmp_path, without_report):
    """All target outcomes but the order of ties are noise, so only the source can rank."""
    source = dcmil_jax.run(**feature_inputs, model="ridge", out=tmp_path / "source")
    clinical = target_inputs["clinical"].assign(time_days=np.resize([100, 200], 96), event=1)
    flags = {**target_inputs, "clinical": clinical, "model": "ridge"}
    signal = [np.load(path)[:, 0].mean() for path in sorted(flags["features"].iterdir())]
    correlations = [
        np.corrcoef(
            dcmil_jax.run(**flags, **extra, out=tmp_path / "out").predictions["risk"], signal
        )
        for extra in ({}, {"start_from": source.out})
    ]
    assert correlations[1][0, 1] > max(0.5, correlations[0][0, 1] + 0.2)


def test_patients_of_the_source_are_never_held_out(
    feature_inputs, target_inputs, tmp_path, without_report, caplog
):
    source = dcmil_jax.run(**feature_inputs, model="ridge", out=tmp_path / "source")
    features = shutil.copytree(target_inputs["features"], tmp_path / "features")
    shutil.copy(feature_inputs["features"] / "p005.npy", features / "q000.npy")
    (features / "q001.npy").rename(features / "p001.npy")
    clinical = target_inputs["clinical"].replace({"patient_id": {"q001": "p001"}})

    def find_excluded_ids(start_from, **flags):
        flags |= {"clinical": clinical, "features": features, "model": "ridge"}
        study = dcmil_jax.run(**flags, start_from=start_from, out=tmp_path / "out")
        return set(clinical["patient_id"]) - set(
            pd.read_csv(study.out / "splits.csv")["patient_id"]
        )

    assert find_excluded_ids(source.out) == {"q000", "p001"}
    assert find_excluded_ids(source.out, new_patients=True) == {"q000"}
    published = shutil.copytree(source.out / "model", tmp_path / "published" / "model")
    assert find_excluded_ids(published) == {"q000"}
    assert "recognized only by the content" in caplog.text
    with pytest.raises(InputError, match="trained on all 96 patients"):
        dcmil_jax.run(**feature_inputs, model="ridge", start_from=source.out, out=tmp_path / "all")


def test_new_model_remembers_the_patients_of_its_source(started_study, feature_inputs, tmp_path):
    features = shutil.copytree(feature_inputs["features"], tmp_path / "features")
    np.save(features / "p000.npy", np.load(features / "p000.npy") + 0.1)  # Known by id alone.
    (features / "p001.npy").rename(features / "renamed.npy")  # Known by content alone.
    result = dcmil_jax.predict(model_dir=started_study.out, features=features, out=tmp_path / "out")
    assert result.predictions["seen_in_training"].tolist() == [True] * 96


def test_mismatched_sources_are_refused(feature_study, target_inputs, tmp_path):
    flags = {**target_inputs, "start_from": feature_study.out, "out": tmp_path / "out"}
    for path in target_inputs["features"].iterdir():
        np.save(tmp_path / path.name, np.load(path)[:, :5])
    for extra_flags, message in [
        ({"model": "ridge"}, "needs --model=dcmil"),
        ({"model": "mesonet"}, "does not support --start_from"),
        ({"sweep": "soft_bag_size=3|4"}, "has soft_bag_size=3 in fold 0"),
        ({"features": tmp_path}, "5 columns, and the model takes 6"),
        ({"features": tmp_path, "dry_run": True}, "takes 6 features, not 5"),
        ({"features": None, "tiles": tmp_path}, "Curriculum I would learn others"),
        ({"start_from": FORMAT1_DIRECTORY / "model"}, "each fold's own trained encoder"),
        ({"start_from": tmp_path}, "--start_from: .* has no model.json"),
        ({"out": feature_study.out}, "--start_from would replace"),
    ]:
        with pytest.raises(InputError, match=message):
            dcmil_jax.run(**flags | extra_flags)


def test_model_of_format1_is_a_source(tmp_path, without_report):
    source = FORMAT1_DIRECTORY / "survival_models" / "dcmil"
    survival = dcmil_jax.load_model(source).survival
    inputs = write_feature_cohort(tmp_path)
    for path in inputs["features"].iterdir():
        np.save(path, np.resize(np.load(path), (4, survival.feature_dim)))
    flags = {k: v for k, v in survival.architecture.items() if k != "double_softmax"}
    flags |= {"folds": 2, "epochs": 1, "rotations": 1, "new_patients": True}
    study = dcmil_jax.run(**inputs, **flags, start_from=source, out=tmp_path / "out")
    assert np.isfinite(study.predictions["risk"]).all()
    assert set(study.curves["member"]) == {0, 1}


def test_chain_of_starts_keeps_the_known_ids_of_an_incomplete_source():
    folds = [Fold(0, ("a",), (), ("b",))]
    second = StudyPatients(folds=folds).inherit_patients(StudyPatients())
    third = StudyPatients(folds=[Fold(0, ("c",), (), ("d",))]).inherit_patients(second)
    is_training = third.flag_training_patients({"a": ["a"], "z": ["z"]}, {}, False)
    assert is_training.tolist() == [True, pd.NA]
