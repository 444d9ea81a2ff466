import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical.cohort import compute_risk_labels, read_cohort
from dcmil_jax.clinical.split_files import read_splits
from dcmil_jax.clinical.splits import Fold, create_folds, create_split_table, restrict_folds
from dcmil_jax.config import CohortConfig, SplitConfig
from dcmil_jax.runtime.files import write_csv


def create_patients(patient_count=100, seed=0):
    rng = np.random.default_rng(seed)
    time_days = pd.Series(rng.uniform(1, 2500, patient_count))
    event = pd.Series(rng.random(patient_count) < 0.6)
    return pd.DataFrame(
        {
            "patient_id": [f"{index:03}" for index in range(patient_count)],
            "time_days": time_days,
            "event": event,
            "label": compute_risk_labels(time_days, event, 1095),
            "site": rng.choice(list("abcdefghijkl"), patient_count).astype(object),
        }
    )


def draw_folds(patients, **flags):
    return create_folds(patients, SplitConfig(**flags), None)


def read_folds(patients, path, **flags):
    return create_folds(patients, SplitConfig(splits=path, **flags), read_splits(path))


def write_splits(directory, split_table):
    write_csv(directory / "splits.csv", split_table)
    return directory / "splits.csv"


PATIENTS = create_patients()
FOLDS, _ = draw_folds(PATIENTS)
SPLIT_TABLE = create_split_table(FOLDS)


def test_folds_are_stratified_by_label_and_validation_is_a_quarter_of_non_test():
    labels = PATIENTS.set_index("patient_id").label.fillna(2)
    assert sorted(patient_id for fold in FOLDS for patient_id in fold.test) == list(labels.index)
    for fold in FOLDS:
        assert sorted(fold.train + fold.validation + fold.test) == list(labels.index)
        assert (len(fold.validation), len(fold.test)) == (20, 20)
        assert (labels[list(fold.test)].value_counts() - labels.value_counts() / 5).abs().max() < 1


def test_folds_depend_on_seed_and_repeat_but_not_on_row_order():
    folds, _ = draw_folds(PATIENTS[::-1], repeats=2)
    assert folds[:5] == FOLDS
    assert [fold.index for fold in folds] == list(range(10))
    other_seed_folds, _ = draw_folds(PATIENTS, seed=1)
    assert folds[5].test != FOLDS[0].test != other_seed_folds[0].test


@pytest.mark.parametrize(
    ("group_by_site", "expected_validation", "expected_test"),
    [
        (False, ("003", "011", "019", "020", "046"), ("001", "002", "006", "017", "021")),
        (True, ("004", "008", "010", "011", "014"), ("003", "007", "012", "021", "033")),
    ],
)
def test_seed_draws_the_same_folds_as_release_0_1(
    group_by_site, expected_validation, expected_test
):
    folds, _ = draw_folds(PATIENTS, seed=3, group_by_site=group_by_site)
    assert (folds[1].validation[:5], folds[1].test[:5]) == (expected_validation, expected_test)


def test_group_by_site_keeps_sites_disjoint_and_excludes_patients_without_a_site():
    patients = PATIENTS.assign(site=PATIENTS.site.mask(PATIENTS.index == 0))
    folds, excluded = draw_folds(patients, folds=3, group_by_site=True)
    sites = patients.set_index("patient_id").site
    for fold in folds:
        assert not set(sites[list(fold.test)]) & set(sites[list(fold.train + fold.validation)])
        assert 25 <= len(fold.test) <= 41
    assert excluded.patient_id.tolist() == ["000"]
    with pytest.raises(InputError, match="--site_column"):
        draw_folds(PATIENTS.assign(site=None), group_by_site=True)


def test_paper_protocol_validates_on_the_test_split_and_round_trips(tmp_path):
    folds, _ = draw_folds(PATIENTS, protocol="paper")
    assert all(fold.validation == fold.test and len(fold.train) == 80 for fold in folds)
    for split_table in (create_split_table(folds), SPLIT_TABLE):
        path = write_splits(tmp_path, split_table)
        assert read_folds(PATIENTS, path, protocol="paper")[0] == folds
    assert restrict_folds(folds, PATIENTS)[0] == folds


def test_fold_round_trips_through_json():
    assert Fold.from_json(json.loads(json.dumps(dataclasses.asdict(FOLDS[1])))) == FOLDS[1]


def test_validation_split_does_not_depend_on_test_outcomes(tmp_path):
    path = write_splits(tmp_path, SPLIT_TABLE.replace({"role": {"validation": "train"}}))
    is_test = PATIENTS.patient_id.isin(FOLDS[0].test)
    modified_patients = pd.concat([PATIENTS[~is_test], create_patients(seed=1)[is_test]])
    original_folds, _ = read_folds(PATIENTS, path)
    modified_folds, _ = read_folds(modified_patients, path)
    assert original_folds[0] == modified_folds[0]
    assert len(original_folds[0].validation) == 20
    assert original_folds[1] != modified_folds[1]


def test_existing_folds_are_restricted_to_the_cohort(tmp_path):
    patients = create_patients(101)[1:]
    path = write_splits(tmp_path, SPLIT_TABLE)
    for folds, excluded in (read_folds(patients, path), restrict_folds(FOLDS, patients)):
        assert len(create_split_table(folds)) == 5 * 99
        assert excluded.patient_id.tolist() == ["100"]


@pytest.mark.parametrize("tool", ["survpath", "clam"])
def test_directory_of_wide_format_files_is_read(tmp_path, tool):
    for fold in FOLDS[:2]:
        ids_by_column = {"train": fold.train + fold.validation, "val": fold.test}
        if tool == "clam":
            ids_by_column = {"train": fold.train, "val": fold.validation, "test": fold.test}
        table = pd.DataFrame({name: pd.Series(ids) for name, ids in ids_by_column.items()})
        table.to_csv(tmp_path / f"splits_{fold.index}.csv")
    assert read_folds(PATIENTS, tmp_path)[0] == FOLDS[:2]


@pytest.mark.parametrize(
    ("split_table", "message"),
    [
        (pd.concat([SPLIT_TABLE, SPLIT_TABLE[:1].assign(role="test")]), "train and test of fold 0"),
        (SPLIT_TABLE.assign(patient_id="x" + SPLIT_TABLE.patient_id), "No patient of --splits"),
        (SPLIT_TABLE.replace({"role": {"test": "holdout"}}), "'holdout' in row"),
        (SPLIT_TABLE.assign(fold="a"), "not fold indices"),
        (SPLIT_TABLE[SPLIT_TABLE.role != "test"], "the 0 test patients of fold 0"),
    ],
)
def test_invalid_split_file_is_rejected(tmp_path, split_table, message):
    with pytest.raises(InputError, match=message):
        read_folds(PATIENTS, write_splits(tmp_path, split_table))


@pytest.mark.parametrize("slide_format", ["slide_{}", "slide_{}.svs", "{}"])
def test_clam_splits_of_slide_ids_are_mapped_to_patients(tmp_path, slide_format):
    slides = pd.concat([PATIENTS, PATIENTS], ignore_index=True)
    slides["slide_id"] = [slide_format.format(1000 + index) for index in slides.index]
    cohort = read_cohort(slides, CohortConfig())
    columns = {
        role: slides.slide_id[slides.patient_id.isin(patient_ids)].reset_index(drop=True)
        for role, patient_ids in zip(
            ("train", "val", "test"), dataclasses.astuple(FOLDS[0])[1:], strict=True
        )
    }
    if slide_format == "{}":  # The padded columns are written as floats.
        columns = {role: slide_ids.astype(int) for role, slide_ids in columns.items()}
    pd.DataFrame(columns).to_csv(tmp_path / "splits_0.csv")
    config, split_table = SplitConfig(splits=tmp_path), read_splits(tmp_path)
    assert create_folds(cohort.patients, config, split_table, cohort)[0] == FOLDS[:1]

    split_table.loc[0, "role"] = "test"  # That patient's other slide stays in train.
    with pytest.raises(InputError, match=f"several roles .* {FOLDS[0].train[0]}"):
        create_folds(cohort.patients, config, split_table, cohort)


def test_splits_flag_without_split_table_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="split_table is None"):
        draw_folds(PATIENTS, splits=tmp_path)


def test_group_by_site_rejects_splits_with_a_site_in_train_and_test(tmp_path):
    with pytest.raises(InputError, match="site a in both train and test"):
        read_folds(PATIENTS, write_splits(tmp_path, SPLIT_TABLE), group_by_site=True)


def test_cohort_with_too_few_events_is_rejected():
    with pytest.raises(InputError, match="Too few events for --folds=5"):
        draw_folds(PATIENTS.assign(event=PATIENTS.index < 4))


def test_fold_with_overlapping_splits_is_rejected():
    with pytest.raises(InputError, match="001 has two roles"):
        restrict_folds([Fold(0, ("001",), ("002",), ("001",))], PATIENTS)


def test_real_survpath_splits_test_each_patient_once(shared):
    directory = shared / "data/clinical"
    patients = read_cohort(directory / "survpath_blca.csv", CohortConfig()).patients
    folds, _ = read_folds(patients, directory / "survpath_blca_splits")
    test_ids = [patient_id for fold in folds for patient_id in fold.test]
    assert len(test_ids) == len(set(test_ids)) == 359
