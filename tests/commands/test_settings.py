"""Flags as keyword arguments, and the output directory."""

import inspect
import json
import subprocess
import sys

import filelock
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.commands.settings import COMMANDS, create_settings
from dcmil_jax.config import SurvivalTrainingConfig
from dcmil_jax.survival.network_model import DCMILModel


@pytest.fixture
def clinical_path(tmp_path):
    rows = [f"p{index},{100 * index + 50},{index % 3 > 0:d}" for index in range(40)]
    (tmp_path / "clinical.csv").write_text("\n".join(["patient_id,time_days,event", *rows]))
    return tmp_path / "clinical.csv"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_a_function_with_named_parameters(name):
    parameters = inspect.signature(getattr(dcmil_jax, name)).parameters
    assert list(parameters) == [option.name for option in COMMANDS[name].get_options()]


def test_signature_shows_types_and_defaults():
    signature = str(inspect.signature(dcmil_jax.run))
    assert "folds: 'int' = 5" in signature
    assert "clinical: 'str | os.PathLike | pandas.DataFrame | None' = None" in signature


def test_explicit_flags_override_the_defaults_of_the_model():
    settings = create_settings("demo", {"model": "wsisa", "epochs": 7})
    training = settings.survival_training
    assert (training.learning_rate, training.batch_size, training.epochs) == (5e-4, 30, 7)
    assert settings.components.tile_features == "pixels"
    assert settings.explicit_flags == {"model", "epochs"}
    assert create_settings("demo", {}).survival_training == SurvivalTrainingConfig()


def test_model_object_sets_the_recorded_architecture():
    flags = create_settings("demo", {"model": DCMILModel(soft_bag_size=5)}).get_flags()
    assert (flags["model"], flags["soft_bag_size"]) == ("dcmil", 5)


def test_library_call_changes_no_global_state(tmp_path):
    script = """
import logging, os, sys
import cv2, jax, matplotlib, numpy, tensorflow
def get_state():
    return (
        dict(os.environ), dict(jax.config.values), dict(matplotlib.rcParams.copy()),
        logging.root.handlers[:], logging.getLogger("dcmil_jax").handlers[:],
        numpy.geterr(), cv2.getNumThreads(),
    )
import flax.linen, optax, orbax.checkpoint, sklearn
expected = get_state()
import dcmil_jax
dcmil_jax.predict(model_dir=sys.argv[1], tiles=sys.argv[1] + "/tiles", out=sys.argv[2])
for actual_part, expected_part in zip(get_state(), expected):
    assert actual_part == expected_part, (actual_part, expected_part)
"""
    pytest.importorskip("tensorflow")
    sample_directory = __file__.replace("commands/test_settings.py", "formats/v1")
    subprocess.run([sys.executable, "-c", script, sample_directory, tmp_path], check=True)


def test_file_of_the_user_is_never_replaced(clinical_path, tmp_path):
    (tmp_path / "splits.csv").write_text("original")
    with pytest.raises(InputError, match=r"splits\.csv, not written by dcmil"):
        dcmil_jax.cohort(clinical=clinical_path, out=tmp_path)
    assert (tmp_path / "splits.csv").read_text() == "original"


def test_command_does_not_replace_its_input(clinical_path, tmp_path):
    dcmil_jax.cohort(clinical=clinical_path, out=tmp_path)
    with pytest.raises(InputError, match="would replace its --clinical"):
        dcmil_jax.cohort(clinical=tmp_path / "cohort.csv", out=tmp_path)


def test_locked_output_directory_is_rejected(clinical_path, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another dcmil"):
        dcmil_jax.cohort(clinical=clinical_path, out=tmp_path)


def test_failed_run_returns_the_outputs_to_their_previous_owner(clinical_path, tmp_path):
    dcmil_jax.cohort(clinical=clinical_path, out=tmp_path)
    expected = json.loads((tmp_path / ".dcmil.json").read_bytes())
    with pytest.raises(InputError, match="absent"):
        dcmil_jax.run(clinical=clinical_path, features=tmp_path, time_column="absent", out=tmp_path)
    assert json.loads((tmp_path / ".dcmil.json").read_bytes()) == expected
