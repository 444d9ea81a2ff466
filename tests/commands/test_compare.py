"""`dcmil compare` on files. tests/evaluation/test_comparison.py tests the statistics."""

import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import cli
from dcmil_jax.evaluation.headline import headline
from dcmil_jax.runtime import files
from tests.evaluation.fixtures import create_fold_predictions, create_patients

# A CSV reader can corrupt these ids, as a formula, a missing value and a number.
PATIENTS = create_patients().replace({"p00000": "=1+1", "p00001": "NA", "p00002": "007"})
SIGNAL_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"])
AGE_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["age"])
RISK_TABLE = SIGNAL_PREDICTIONS.query("role == 'test'").drop(columns="role")


def write_run(directory, fold_predictions, checksums=None, **flags):
    """Without `checksums`, config.json is that of release 0.1.0."""
    files.write_csv(directory / "fold_predictions.csv", fold_predictions)
    files.write_csv(directory / "cohort.csv", PATIENTS.astype({"event": int}))
    defaults = {"horizon_years": 3.0, "protocol": "nested", "seed": 0, "features": "features"}
    config = {"settings": defaults | {"out": directory} | flags}
    config |= {"input_checksums": checksums} if checksums else {}
    files.write_json(directory / "config.json", config)
    return directory


@pytest.fixture
def reference_run(tmp_path):
    return write_run(tmp_path / "age", AGE_PREDICTIONS)


def test_each_run_is_compared_with_the_first(reference_run, tmp_path, capsys):
    run = write_run(tmp_path / "signal", SIGNAL_PREDICTIONS, protocol="paper")
    cli.main(["compare", str(reference_run), str(run), f"--out={tmp_path}"])
    row = pd.read_csv(tmp_path / "comparison.csv").iloc[0]
    assert (row["run"], row["reference"]) == (str(run), str(reference_run))
    assert row["value"] == pytest.approx(headline(SIGNAL_PREDICTIONS, PATIENTS).mean)
    assert row["reference_value"] == pytest.approx(headline(AGE_PREDICTIONS, PATIENTS).mean)
    assert "optimistic" in row["note"]
    assert f"{run} is optimistic" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fold_predictions", "message"),
    [
        (SIGNAL_PREDICTIONS.query("patient_id != '=1+1'"), r"cannot be compared.*first: =1\+1"),
        (SIGNAL_PREDICTIONS.drop(columns="role"), r"Cannot parse the results in .*signal.*role"),
    ],
)
def test_unpaired_or_malformed_run_is_rejected(reference_run, tmp_path, fold_predictions, message):
    runs = [reference_run, write_run(tmp_path / "signal", fold_predictions)]
    with pytest.raises(dcmil_jax.InputError, match=message):
        dcmil_jax.compare(runs=runs, out=tmp_path)


def test_two_finished_runs_are_required(reference_run, tmp_path):
    with pytest.raises(dcmil_jax.InputError, match="two or more"):
        dcmil_jax.compare(runs=[reference_run], out=tmp_path)
    with pytest.raises(dcmil_jax.InputError, match="has no fold_predictions"):
        dcmil_jax.compare(runs=[reference_run, tmp_path], out=tmp_path)


@pytest.mark.parametrize(
    ("flags", "checksum", "is_grouped"),
    [
        ({"weight_seed": 1}, "a", True),
        ({"seed": 1, "splits": "splits.csv"}, "a", True),
        ({"seed": 1, "features": "moved", "threads": 2, "covariates": ["age"]}, "a", True),
        ({"seed": 1, "width": 8}, "a", True),
        ({"seed": 1}, None, True),
        ({"seed": 1, "features": "other"}, None, False),
        ({"weight_seed": 1}, "b", False),
        ({"weight_seed": 1, "learning_rate": 0.1}, "a", False),
        ({"weight_seed": 0}, "a", False),
    ],
)
def test_studies_are_one_method_if_only_their_seeds_differ(tmp_path, flags, checksum, is_grouped):
    runs = [
        write_run(tmp_path / "first", AGE_PREDICTIONS, checksum and {"features": "a"}),
        write_run(
            tmp_path / "second", SIGNAL_PREDICTIONS, checksum and {"features": checksum}, **flags
        ),
    ]
    row = dcmil_jax.compare(runs=[*runs, runs[0]], out=tmp_path).table.iloc[0]
    assert (row["seed_count"], pd.isna(row["p"])) == ((2, True) if is_grouped else (1, False))


@pytest.mark.parametrize("step", [1, -1], ids=["file_last", "file_first"])
@pytest.mark.parametrize(
    "table",
    [
        RISK_TABLE.assign(fold=3 - RISK_TABLE["fold"]),
        RISK_TABLE.assign(seed=RISK_TABLE["fold"]).rename(columns={"patient_id": "case_id"}),
        pd.concat([RISK_TABLE.assign(seed=seed) for seed in (1, 2)]),
        SIGNAL_PREDICTIONS,
    ],
    ids=["folds_from_1", "seed_of_each_fold", "two_seeds", "all_roles"],
)
def test_risk_file_equals_a_study_with_its_risks(reference_run, tmp_path, table, step):
    table.to_csv(tmp_path / "risks.csv", index=False, sep=";", decimal=",")
    actual, expected = (
        dcmil_jax.compare(runs=[reference_run, run][::step], out=tmp_path).table.loc[:, "value":"p"]
        for run in (tmp_path / "risks.csv", write_run(tmp_path / "signal", SIGNAL_PREDICTIONS))
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (RISK_TABLE.drop(columns="risk"), "no column for risk"),
        (RISK_TABLE.replace({"007": "7"}), "not patients of the study .first: '7' in row"),
        (RISK_TABLE.assign(risk=RISK_TABLE["risk"].shift()), "not finite numbers .* in row 2"),
        (pd.concat([RISK_TABLE, RISK_TABLE[:1]]), "repeat a patient within a fold"),
        (RISK_TABLE.query("patient_id != '007'"), "only one of them .first: 007, in .*age"),
        (RISK_TABLE.assign(fold=RISK_TABLE["fold"].to_numpy()[::-1] % 2), "has 2 folds"),
    ],
)
def test_invalid_risk_file_is_rejected(reference_run, tmp_path, table, message):
    table.to_csv(tmp_path / "risks.csv", index=False)
    with pytest.raises(dcmil_jax.InputError, match=rf"risks\.csv.*{message}"):
        dcmil_jax.compare(runs=[reference_run, tmp_path / "risks.csv"], out=tmp_path)


def test_risk_files_need_a_study_for_their_outcomes(reference_run, tmp_path):
    with pytest.raises(dcmil_jax.InputError, match="outcomes from a study"):
        dcmil_jax.compare(runs=list(reference_run.glob("*.csv")), out=tmp_path)
