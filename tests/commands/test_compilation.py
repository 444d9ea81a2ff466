import os
import subprocess
import sys

import jax

import dcmil_jax
from tests.commands.fixtures import FEATURE_FLAGS


def test_a_second_command_loads_every_program_from_the_cache(
    feature_inputs, feature_study, tmp_path
):
    environment = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [
        sys.executable,
        "-m",
        "dcmil_jax",
        "predict",
        f"--model_dir={feature_study.out}/model",
    ]
    command += [f"--features={feature_inputs['features']}", f"--out={tmp_path / 'out'}"]
    first_log, second_log = (
        subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
        for _ in range(2)
    )
    program_count = second_log.count("Finished XLA compilation")
    assert "cache hit" not in first_log
    assert second_log.count("Persistent compilation cache hit") == program_count > 0


def test_a_second_call_compiles_nothing(
    feature_inputs, feature_study, tmp_path, without_report, caplog
):
    with jax.log_compiles():
        dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, out=tmp_path)
        assert "XLA compilation" not in caplog.text
        jax.jit(lambda value: value + 1)(0)
        assert "XLA compilation" in caplog.text
