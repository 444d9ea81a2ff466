"""config.json, and `--config`."""

import datetime
import hashlib
import json
import shlex
import shutil

import pytest

import dcmil_jax
from dcmil_jax import InputError, cli
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.runtime.source_hash import hash_source
from tests.commands.fixtures import permute_outcomes, read_fold_risks


def read_config(directory):
    return json.loads((directory / "config.json").read_bytes())


def write_edited_config(study, directory, explicit_flags=(), **settings):
    config = read_config(study.out)
    config["settings"] |= settings
    config["explicit_flags"] += explicit_flags
    (directory / "config.json").write_text(json.dumps(config))
    return directory / "config.json"


def test_config_records_the_command_the_code_and_the_inputs(feature_study, feature_inputs):
    config = read_config(feature_study.out)
    assert {"run", "--folds=3", "--learning_rate=0.003"} < set(shlex.split(config["command_line"]))
    assert config["source_hash"] == hash_source(".")
    expected = hashlib.sha256(feature_inputs["clinical"].read_bytes()).hexdigest()
    assert config["input_checksums"].keys() == {"clinical", "features"}
    assert config["input_checksums"]["clinical"] == expected
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(config["date"])
    assert 0 < config["duration_seconds"] < age.total_seconds() + 1


def test_config_repeats_a_study_from_another_directory(
    feature_inputs, tmp_path, monkeypatch, without_report, caplog
):
    shutil.copytree(feature_inputs["clinical"].parent, tmp_path / "first")
    monkeypatch.chdir(tmp_path / "first")
    dcmil_jax.run(clinical="clinical.csv", features="features", model="ridge", seed=3)
    monkeypatch.chdir(tmp_path)
    dcmil_jax.run(config="first/out/config.json", out="second")
    assert read_fold_risks(tmp_path / "second").equals(read_fold_risks(tmp_path / "first/out"))
    assert "No effect" not in caplog.text
    assert "other content" not in caplog.text

    table = permute_outcomes(feature_inputs["clinical"], ["p000", "p001"])
    table.to_csv("first/clinical.csv", index=False)
    shutil.move("first/features/p000.npy", "p000.npy")
    dcmil_jax.run(config="second/config.json", out="third")
    assert "--clinical has other content" in caplog.text
    assert "--features has other content" in caplog.text


def test_flags_override_the_config_and_its_defaults_override_todays(feature_study, tmp_path):
    path = write_edited_config(feature_study, tmp_path, batch_size=5)
    settings = create_settings("run", {"config": path, "epochs": 2})
    training = settings.survival_training
    assert (training.epochs, training.rotations, training.batch_size) == (2, 2, 5)
    assert settings.paths.out != feature_study.out
    settings = create_settings("run", {"config": path, "model": "abmil", "tiles": tmp_path})
    assert (settings.survival_training.batch_size, settings.paths.features) == (32, None)


def test_config_imports_no_module_that_the_user_did_not_name(feature_study, tmp_path):
    path = write_edited_config(feature_study, tmp_path, ["model"], model="unknown_module:Model")
    with pytest.raises(InputError, match="If you trust that code, name it with --model"):
        dcmil_jax.run(config=path, out=tmp_path / "out")


def test_other_json_files_are_refused(feature_study, tmp_path):
    with pytest.raises(SystemExit, match=r"metrics\.json is not the config\.json of a study"):
        cli.main(["run", f"--config={feature_study.out / 'metrics.json'}", f"--out={tmp_path}"])


def test_overrides_displace_the_recorded_flags_that_would_disable_them(feature_study, tmp_path):
    recorded = {"splits": str(tmp_path), "regions": str(tmp_path), "sweep": ["epochs=1|2"]}
    path = write_edited_config(feature_study, tmp_path, list(recorded), **recorded)
    settings = create_settings("run", {"config": path, "folds": 4, "epochs": 3, "tiles": tmp_path})
    assert (settings.split.splits, settings.slide.regions) == (None, None)
    assert settings.experiment.sweep == ()


def test_config_of_a_comparison_method_keeps_the_stores_magnifications(feature_study, tmp_path):
    recorded = {"slides": str(tmp_path), "model": "ridge"}
    path = write_edited_config(
        feature_study, tmp_path, list(recorded), **recorded, features=None, magnifications=1
    )
    settings = create_settings("run", {"config": path})
    assert (settings.tile.magnifications, settings.max_frozen_magnifications) == (3, 1)


def test_studies_of_different_code_are_not_pooled_as_seeds(feature_study, tmp_path):
    directories = [tmp_path / name for name in "abc"]
    for seed, directory in enumerate(directories):
        shutil.copytree(feature_study.out, directory, ignore=shutil.ignore_patterns("work"))
        config = read_config(directory) | {"source_hash": "old" if seed == 0 else "new"}
        config["settings"]["weight_seed"] = seed
        (directory / "config.json").write_text(json.dumps(config))
    row = dcmil_jax.compare(runs=directories, out=tmp_path / "out").table.iloc[0]
    assert (row["reference_seed_count"], row["seed_count"]) == (1, 2)
