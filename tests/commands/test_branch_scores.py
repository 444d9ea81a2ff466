from types import SimpleNamespace

import numpy as np
from sklearn.metrics import roc_auc_score

from dcmil_jax.clinical.splits import Fold
from dcmil_jax.pipeline.branch_scores import score_branches
from dcmil_jax.tiles.spec import TileSpec

PATIENT_IDS = [f"p{index}" for index in range(200)]
LABELS = np.arange(200) % 2


def score_test_patients(labels):
    """Only the finer branch's features follow `LABELS`."""
    bags = np.random.default_rng(0).normal(size=(200, 3, 4))
    bags[:, :, 3] += 3 * LABELS[:, None]
    files = {
        name: SimpleNamespace(read=bag.copy) for name, bag in zip(PATIENT_IDS, bags, strict=True)
    }
    splits = SimpleNamespace(
        folds=[Fold(0, PATIENT_IDS[:80], PATIENT_IDS[80:100], PATIENT_IDS[100:])],
        slides_by_patient={name: [name] for name in PATIENT_IDS},
        get_risk_labels=lambda names: labels[list(map(PATIENT_IDS.index, names))],
    )
    inputs = SimpleNamespace(
        encoder_history=[],
        tiles=SimpleNamespace(spec=TileSpec(magnifications=2)),
        splits=splits,
        feature_sets={0: SimpleNamespace(files=files)},
    )
    tables = score_branches(inputs)
    return {name: rows["risk"][rows["role"] == "test"].tolist() for name, rows in tables.items()}


def test_branch_without_signal_scores_at_chance_beside_one_with_signal():
    risks = score_test_patients(LABELS)
    assert abs(roc_auc_score(LABELS[100:], risks["10x"]) - 0.5) < 0.15
    assert roc_auc_score(LABELS[100:], risks["20x"]) > 0.95


def test_branch_scores_ignore_the_test_patients_labels():
    flipped_labels = np.concatenate([LABELS[:100], 1 - LABELS[100:]])
    assert score_test_patients(flipped_labels) == score_test_patients(LABELS)
