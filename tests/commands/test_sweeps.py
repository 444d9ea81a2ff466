"""`--sweep`, `--weight_seed` and `--protocol=fixed_epochs`."""

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.bags import loader
from tests.commands.fixtures import FEATURE_FLAGS, SLIDE_FLAGS, permute_outcomes, read_fold_risks

SWEEP = "learning_rate=1e-6|3e-3|1e-2"
FLAGS = {name: value for name, value in FEATURE_FLAGS.items() if name != "learning_rate"}


@pytest.fixture(scope="module")
def sweep_study(feature_inputs, tmp_path_factory):
    return dcmil_jax.run(**feature_inputs, **FLAGS, sweep=SWEEP, out=tmp_path_factory.mktemp("a"))


def get_choices(study):
    return study.sweep.query("chosen").set_index("fold").sort_index()


def test_each_fold_reports_the_model_with_its_best_validation_c(sweep_study, feature_study):
    table = pd.read_csv(sweep_study.out / "sweep.csv")
    assert list(table) == ["learning_rate", "fold", "validation_c_index", "chosen"]
    best = table.groupby("fold")["validation_c_index"].max().tolist()
    assert get_choices(sweep_study)["validation_c_index"].tolist() == pytest.approx(best)
    assert sweep_study.metrics["validation_c_index"]["folds"] == pytest.approx(best)
    single_c = table.query("learning_rate == 3e-3")["validation_c_index"].tolist()
    assert feature_study.metrics["validation_c_index"]["folds"] == pytest.approx(single_c)
    differences = read_fold_risks(sweep_study.out) - read_fold_risks(feature_study.out)
    is_equal = differences.abs().groupby("fold").max() < 1e-5
    assert is_equal.tolist() == (get_choices(sweep_study)["learning_rate"] == 3e-3).tolist()
    assert "from the grid: learning_rate of 1e-6, 3e-3, 1e-2" in sweep_study.report.read_text()


def test_test_outcomes_change_neither_the_choice_nor_the_risks(
    sweep_study, feature_inputs, tmp_path, without_report
):
    test_ids = sweep_study.predictions.query("fold == 0")["patient_id"]
    actual = dcmil_jax.run(
        clinical=permute_outcomes(feature_inputs["clinical"], test_ids),
        features=feature_inputs["features"],
        splits=sweep_study.out / "splits.csv",
        sweep=SWEEP,
        out=tmp_path,
        **FLAGS,
    )
    assert actual.sweep.query("fold == 0").equals(sweep_study.sweep.query("fold == 0"))
    assert not actual.sweep.equals(sweep_study.sweep)
    expected_risks = read_fold_risks(sweep_study.out).xs(0, level="fold")
    assert read_fold_risks(tmp_path).xs(0, level="fold").equals(expected_risks)


def test_saved_model_keeps_the_architecture_of_each_fold(feature_inputs, tmp_path, without_report):
    flags = FLAGS | {"epochs": 1, "rotations": 1, "folds": 4, "learning_rate": 1e-6}
    study = dcmil_jax.run(**feature_inputs, **flags, sweep="soft_bag_size=1|2", out=tmp_path / "a")
    sizes = get_choices(study)["soft_bag_size"].tolist()
    assert set(sizes) == {1, 2}
    models = dcmil_jax.load_model(study.out).survival_models.values()
    assert [model.network.soft_bag_size for model in models] == sizes
    dcmil_jax.predict(model_dir=study.out, features=feature_inputs["features"], out=tmp_path / "b")
    expected = study.predictions.set_index(["patient_id", "fold"])["risk"]
    np.testing.assert_allclose(read_fold_risks(tmp_path / "b")[expected.index], expected, atol=1e-4)


def test_settings_share_each_read_of_streamed_bags(
    feature_inputs, tmp_path, without_report, monkeypatch
):
    bag_counts, load_buffers = [], loader._load_buffers

    def count_bags(bags, padded_length):
        bag_counts[-1] += len(bags)
        return load_buffers(bags, padded_length)

    monkeypatch.setattr(loader, "_load_buffers", count_bags)
    flags = {"folds": 2, "epochs": 2, "rotations": 1, "cache_gb": 0, "model": "abmil"}
    for index, sweep in enumerate(["", SWEEP + "|1e-4|1e-5"]):
        bag_counts.append(0)
        dcmil_jax.run(**feature_inputs, **flags, sweep=sweep, out=tmp_path / str(index))
    assert bag_counts[0] <= bag_counts[1] < 1.3 * bag_counts[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sweep": "learning_rate=1e-4,3e-4"}, "'3e-4' is not of the form"),
        ({"sweep": "learning_rat=1|2"}, r"It takes learning_rate\.$"),
        ({"sweep": "width=8|16"}, "cannot vary 'width'"),
        ({"sweep": "epochs=0|1"}, "epochs must be above 0"),
        ({"sweep": "contrast=maybe"}, "contrast must be true or false"),
        ({"sweep": "epochs=1,epochs=2"}, "names epochs twice"),
        ({"sweep": "epochs=" + "|".join(map(str, range(1, 502)))}, "the limit is 500"),
        ({"sweep": SWEEP, "protocol": "paper"}, "has none besides the test patients"),
        ({"sweep": SWEEP, "protocol": "fixed_epochs"}, "Use --protocol=nested"),
        ({"sweep": SWEEP, "model": "ridge"}, "learning_rate has no effect"),
        ({"sweep": "soft_bag=true|false", "model": "abmil"}, "soft_bag has no effect"),
    ],
)
def test_invalid_sweeps_are_refused_before_training(feature_inputs, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        dcmil_jax.run(**feature_inputs, **flags, out=tmp_path)
    assert not (tmp_path / "work").exists()


def test_weight_seed_changes_the_risks_and_not_the_folds(
    feature_study, feature_inputs, tmp_path, without_report
):
    study = dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, weight_seed=1, out=tmp_path)
    assert (tmp_path / "splits.csv").read_text() == (feature_study.out / "splits.csv").read_text()
    assert not np.allclose(study.predictions["risk"], feature_study.predictions["risk"], atol=0.01)


def test_fixed_epochs_keeps_the_last_epoch_and_gives_no_probabilities(feature_inputs, tmp_path):
    study = dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, protocol="fixed_epochs", out=tmp_path)
    roles = pd.read_csv(tmp_path / "splits.csv")["role"].value_counts().to_dict()
    assert roles == {"train": 2 * 96, "test": 96}
    assert study.curves.query("selected")["epoch"].tolist() == [FEATURE_FLAGS["epochs"]] * 3
    assert study.curves["validation_score"].isna().all()
    assert study.metrics["c_index"]["mean"] > 0.72
    assert set(study.predictions["risk_group"]) == {"low", "high"}
    assert study.predictions["survival_probability"].isna().all()
    assert "needs validation patients" in study.metrics["brier"]["reason"]
    assert study.metrics["validation_c_index"]["mean"] is None


def test_ridge_without_validation_patients_is_not_overfitted(tmp_path, without_report):
    """On training patients, noise is fitted best by the weakest penalty."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"patient_id": range(60), "time_days": range(1, 61), "event": 1})
    for patient_id in table["patient_id"]:
        np.save(tmp_path / f"{patient_id}.npy", rng.normal(size=(1, 80)))
    flags = {"model": "ridge", "protocol": "fixed_epochs", "out": tmp_path / "out"}
    dcmil_jax.run(clinical=table, features=tmp_path, **flags)
    ensembles = dcmil_jax.load_model(tmp_path / "out").survival.ensembles.values()
    assert max(ensemble.states[0]["penalty"] for ensemble in ensembles) > 100


def test_fixed_epochs_applies_to_curriculum1(slide_inputs, tmp_path, without_report):
    flags = SLIDE_FLAGS | {"magnifications": 1, "model": "ridge", "tile_features": "none"}
    study = dcmil_jax.run(**slide_inputs, **flags, protocol="fixed_epochs", out=tmp_path)
    selected = study.curves.query("selected")
    assert selected["epoch"].tolist() == [2, 2]
    assert study.curves["validation_loss"].isna().all()
