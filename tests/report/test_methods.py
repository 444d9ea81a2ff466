import dataclasses

import pytest

from dcmil_jax.report.methods import format_methods
from dcmil_jax.report.results import evaluate_study
from tests.evaluation.fixtures import create_fold_predictions, create_patients
from tests.report.fixtures import ENCODER_DESCRIPTION, create_report_inputs

PATIENTS = create_patients(60).assign(site=None)
FOLD_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"])


def generate_methods(encoder_description=ENCODER_DESCRIPTION, **flags):
    inputs = create_report_inputs(PATIENTS, FOLD_PREDICTIONS, **flags)
    inputs = dataclasses.replace(inputs, encoder_description=encoder_description)
    return format_methods(evaluate_study(inputs))


def test_methods_state_the_training_flags():
    methods = generate_methods(contrast=False, soft_bag_size=7, tile_px=128, endpoint="PFI")
    assert "tiles of 64 µm" in methods
    assert f"{ENCODER_DESCRIPTION} In each fold this encoder" in methods
    assert "soft bag of 7" in methods
    assert "without two-tier contrastive learning" in methods
    assert "progression-free" in methods
    assert "Checkpoints, the scale of the risk" in methods


@pytest.mark.parametrize("description", ["Tiles were averaged.", "Tiles were averaged"])
def test_custom_encoder_is_described_by_its_description_and_import_string(description):
    methods = generate_methods(description, tile_features="lab.encoders:MeanColor")
    assert "Tiles were averaged. The encoder was implemented by lab.encoders:MeanColor." in methods
    assert "In each fold this encoder" not in methods
    assert "ResNet" not in methods


def test_custom_survival_model_is_named_without_claims_about_its_training():
    methods = generate_methods(model="lab.models:MeanCox", tile_features="resnet18")
    assert "implemented by lab.models:MeanCox" in methods
    assert "The scale of the risk" in methods
    for phrase in ("DC-MIL", "Cox loss", "epochs", "Checkpoints", "settings that are listed"):
        assert phrase not in methods


def test_precomputed_features_have_no_sentence_about_tiles():
    methods = generate_methods(encoder_description=None, model="abmil")
    assert methods.startswith("Each slide was represented by precomputed features.")
    assert "The survival model was abmil" in methods
    assert "tile" not in methods
