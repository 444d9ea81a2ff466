import jax
import numpy as np

from dcmil_jax.survival.mesonet import MesoNetModel
from tests.survival.fixtures import TEST, create_bags, create_runs


def test_group_result_and_checkpoint_are_independent_of_other_groups(tmp_path):
    model, bags = MesoNetModel(), create_bags()
    runs = create_runs(2, np.arange(16, 64), TEST[:16], "fold 1")
    joint_results = model.fit_runs(bags, [*create_runs(1), *runs], tmp_path / "joint")
    separate_results = model.fit_runs(bags, runs, tmp_path / "separate")
    for actual, expected in zip(joint_results[1:], separate_results, strict=True):
        np.testing.assert_allclose(actual.held_out_risks, expected.held_out_risks, atol=1e-4)
        preprocessors = actual.state["preprocessor"], separate_results[0].state["preprocessor"]
        jax.tree.map(np.testing.assert_array_equal, *preprocessors)
    joint_keys, separate_keys = (
        {path.name for path in (tmp_path / name).iterdir()} for name in ("joint", "separate")
    )
    assert separate_keys < joint_keys
