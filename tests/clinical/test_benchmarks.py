"""MMP's, PANTHER's and Patho-Bench's layouts, as both `--clinical` and `--splits`."""

import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError

PATIENTS = pd.DataFrame(
    {
        "case_id": [f"c{index:02d}" for index in range(48)],
        "days": range(100, 4900, 100),
        "event": [1, 1, 0, 1] * 12,
        "test_fold": [0, 1, 2] * 16,
    }
)
SLIDES = pd.concat(PATIENTS.assign(slide_id=PATIENTS["case_id"] + suffix) for suffix in "ab")


def write_mmp(directory, cohort_name="COHORT"):
    table = SLIDES[["case_id", "slide_id"]].assign(
        dss_censorship=1 - SLIDES["event"], dss_survival_days=SLIDES["days"]
    )
    for fold in range(3):
        fold_directory = directory / f"{cohort_name}_overall_survival_k={fold}"
        fold_directory.mkdir(parents=True)
        is_test = SLIDES["test_fold"] == fold
        table[~is_test].to_csv(fold_directory / "train.csv", index=False)
        table[is_test].iloc[:, ::-1].to_csv(fold_directory / "test.csv", index=False)
    return directory


def write_patho_bench(directory, first_role="train"):
    table = SLIDES[["case_id", "slide_id"]].assign(
        OS=SLIDES["days"] // 700, OS_event=SLIDES["event"], OS_days=SLIDES["days"]
    )
    for fold in range(3):
        roles = {fold: "test", (fold + 1) % 3: "val", (fold + 2) % 3: first_role}
        table[f"fold_{fold}"] = SLIDES["test_fold"].map(roles)
    directory.mkdir()
    table.to_csv(directory / "k=all.tsv", sep="\t", index=False)
    (directory / "config.yaml").write_text("task_type: survival\n")
    return directory


def read_benchmark(path, tmp_path, **flags):
    return dcmil_jax.cohort(clinical=path, splits=path, out=tmp_path / "out", **flags)


@pytest.mark.parametrize("write_benchmark", [write_mmp, write_patho_bench])
def test_outcomes_and_test_folds_are_the_published_ones(write_benchmark, tmp_path):
    result = read_benchmark(write_benchmark(tmp_path / "splits"), tmp_path)
    assert result.patients["time_days"].tolist() == PATIENTS["days"].tolist()
    assert result.patients["event"].tolist() == PATIENTS["event"].tolist()
    test_rows = result.splits.query("role == 'test'").sort_values("patient_id")
    assert test_rows["fold"].tolist() == PATIENTS["test_fold"].tolist()


def test_published_validation_patients_are_kept_unless_epochs_are_fixed(tmp_path):
    path = write_patho_bench(tmp_path / "splits") / "k=all.tsv"
    validation = read_benchmark(path, tmp_path).splits.query("fold == 0 and role == 'validation'")
    assert set(validation["patient_id"]) == set(PATIENTS.query("test_fold == 1")["case_id"])
    roles = read_benchmark(path, tmp_path, protocol="fixed_epochs").splits.query("fold == 0")[
        "role"
    ]
    assert roles.value_counts().to_dict() == {"train": 32, "test": 16}


def test_one_fold_directory_keeps_its_index(tmp_path):
    path = write_mmp(tmp_path / "splits") / "COHORT_overall_survival_k=2"
    assert set(read_benchmark(path, tmp_path).splits["fold"]) == {2}


def test_ambiguous_and_incomplete_layouts_name_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"fold_0.*are not roles|are not roles.*fold_0"):
        read_benchmark(write_patho_bench(tmp_path / "typo", "trian"), tmp_path)
    directory = write_mmp(write_mmp(tmp_path / "two"), "OTHER")
    with pytest.raises(InputError, match="two directories of fold 0"):
        read_benchmark(directory, tmp_path)
    directory = write_mmp(tmp_path / "incomplete")
    (directory / "COHORT_overall_survival_k=1" / "test.csv").unlink()
    with pytest.raises(InputError, match=r"k=1 needs both train\.csv and test\.csv"):
        read_benchmark(directory, tmp_path)


def test_fold_columns_may_be_respelled_but_not_empty(tmp_path):
    path = write_patho_bench(tmp_path / "splits") / "k=all.tsv"
    expected, table = read_benchmark(path, tmp_path).splits, pd.read_csv(path, sep="\t")
    table.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(path, index=False)
    assert read_benchmark(path, tmp_path).splits.equals(expected)
    table.assign(fold_1="").to_csv(path, index=False)
    with pytest.raises(InputError, match="'fold_1' is empty"):
        read_benchmark(path, tmp_path)


def test_outcomes_that_differ_between_folds_are_refused(tmp_path):
    directory = write_mmp(tmp_path / "splits")
    path = directory / "COHORT_overall_survival_k=0" / "test.csv"
    path.write_text(path.read_text().replace("100,", "150,", 1))
    with pytest.raises(InputError, match="c00"):
        read_benchmark(directory, tmp_path)


def test_mmp_bladder_cohort_has_the_published_counts(shared, tmp_path):
    path = shared / "data" / "clinical" / "mmp_blca_splits"
    patients = read_benchmark(path, tmp_path, endpoint="DSS").patients
    assert (len(patients), patients["event"].sum()) == (359, 113)
