"""The authors' five checkpoints with their splits: `import_reference`, `predict` and `compare`."""

import numpy as np
import pandas as pd
import pytest
from sksurv.metrics import concordance_index_censored

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.pipeline.study_patients import StudyPatients
from tests.commands.fixtures import read_fold_risks
from tests.reference.golden import load_state_dict

PATIENT_IDS = np.array([f"TCGA-A6-{index:04d}" for index in range(50)])
TEST_FOLDS = np.arange(50) % 5


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """Each fold has its own weights and its own features."""
    directory, rng = tmp_path_factory.mktemp("upstream"), np.random.default_rng(0)
    for fold in range(5):
        weights = load_state_dict("survival")
        weights = weights | {"fc.0.weight": rng.normal(size=weights["fc.0.weight"].shape)}
        np.savez(directory / f"c2_fold_{fold}.npz", **weights)
        with pd.ExcelWriter(directory / f"data_{fold}.xlsx") as writer:
            for role, mask in {"train": fold != TEST_FOLDS, "test": fold == TEST_FOLDS}.items():
                pd.DataFrame({0: PATIENT_IDS[mask], 1: 1}).to_excel(writer, sheet_name=role)
        (directory / f"inst_fold_{fold}").mkdir()
        for patient_id in [*PATIENT_IDS, "TCGA-ZZ-0000"]:
            bag = rng.normal(size=(4, 768)).astype(np.float32)
            np.save(directory / f"inst_fold_{fold}" / f"{patient_id}.npy", bag)
    table = {"patient_id": [*PATIENT_IDS, "TCGA-ZZ-0000"], "time_days": rng.integers(9, 3000, 51)}
    pd.DataFrame(table | {"event": 1}).to_csv(directory / "clinical.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def imported(upstream, tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    return dcmil_jax.import_reference(survival=upstream, splits=upstream, out=directory)


@pytest.fixture(scope="module")
def predicted(upstream, imported, tmp_path_factory):
    return dcmil_jax.predict(
        model_dir=imported.parent,
        features=upstream,
        clinical=upstream / "clinical.csv",
        out=tmp_path_factory.mktemp("predicted"),
    )


def test_ids_are_beside_the_model_and_not_in_it(imported):
    assert PATIENT_IDS[0] in (imported.parent / "model_patients.json").read_text()
    for path in filter(lambda path: path.is_file(), imported.rglob("*")):
        assert b"TCGA-A6" not in path.read_bytes()


def test_each_patient_has_the_risk_of_the_fold_that_held_them_out(upstream, predicted, tmp_path):
    table = predicted.predictions.set_index("patient_id").loc[PATIENT_IDS]
    assert table["fold"].tolist() == TEST_FOLDS.tolist()
    assert not table["seen_in_training"].any()
    model = dcmil_jax.import_reference(survival=upstream / "c2_fold_3.npz", out=tmp_path / "model")
    dcmil_jax.predict(model_dir=model, features=upstream / "inst_fold_3", out=tmp_path / "out")
    expected = read_fold_risks(tmp_path / "out").xs(0, level="fold")[PATIENT_IDS[TEST_FOLDS == 3]]
    np.testing.assert_allclose(table["risk"][expected.index], expected, rtol=1e-4)

    expected_c = [
        concordance_index_censored(rows["event"] == 1, rows["time_days"], rows["risk"])[0]
        for _, rows in table.astype({"event": int}).groupby("fold")
    ]
    assert predicted.metrics["c_index"]["folds"] == pytest.approx(expected_c)
    page = predicted.report.read_text()
    assert "5-fold cross-validation" in page
    assert "xternal validation" not in page
    assert "no fold of the model tests this patient" in page


def test_compare_sets_the_imported_folds_beside_a_study(
    upstream, predicted, tmp_path, without_report
):
    inputs = {"clinical": upstream / "clinical.csv", "features": upstream, "splits": upstream}
    study = dcmil_jax.run(**inputs, model="ridge", out=tmp_path / "study")
    row = dcmil_jax.compare(runs=[study.out, predicted.out], out=tmp_path).table.iloc[0]
    assert row["value"] == pytest.approx(predicted.metrics["c_index"]["mean"])
    assert row["difference"] == pytest.approx(row["value"] - row["reference_value"])


def test_checkpoints_need_their_splits(upstream, tmp_path):
    with pytest.raises(InputError, match="needs --splits"):
        dcmil_jax.import_reference(survival=upstream, out=tmp_path)
    with pytest.raises(InputError, match="not the checkpoints' fold 0"):
        dcmil_jax.import_reference(survival=upstream, splits=upstream / "data_1.xlsx", out=tmp_path)


def test_splits_that_list_slides_identify_their_patients():
    patients = StudyPatients(folds=[Fold(0, ("slide_a",), (), ("slide_b",))])
    roles = patients.find_roles({"a": ["slide_a"], "b": ["slide_b"]}, {}, should_match_ids=True)
    assert roles == {"a": (True, []), "b": (False, [0])}
