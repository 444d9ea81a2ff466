import numpy as np

from dcmil_jax.config import SplitConfig
from experiments import null_simulation
from tests.evaluation.fixtures import create_patients


def test_only_the_signal_scenario_departs_from_chance():
    components = null_simulation.compute_components(np.random.default_rng(0).normal(size=(400, 4)))
    patients = create_patients(400)[["patient_id", "site"]]
    simulator = null_simulation.Simulator(patients, components, SplitConfig(folds=3))
    null_results, signal_results = (simulator.run_simulations(2, flag) for flag in (False, True))
    c_indices = null_results.query("statistic == 'C'")["value"]
    assert c_indices.nunique() == 2
    assert (c_indices - 0.5).abs().max() < 0.08
    summary = null_simulation.summarize_results(null_results, signal_results)
    assert summary.loc["Likelihood ratio", "power"] == 1
    assert summary.loc["C", "median with signal"] > 0.58
