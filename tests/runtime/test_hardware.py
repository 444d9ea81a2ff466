import os
import subprocess
import sys
import types

import jax
import pytest

from dcmil_jax.runtime import distributed, hardware


@pytest.mark.parametrize(
    ("platform", "attributes", "expected"),
    [
        ("cpu", {}, "float32"),
        ("gpu", {"compute_capability": "6.0"}, "float32"),
        ("gpu", {"compute_capability": "7.5"}, "float16"),
        ("gpu", {"compute_capability": "8.9"}, "bfloat16"),
        ("gpu", {"compute_capability": "12.0"}, "bfloat16"),
        ("gpu", {"compute_capability": "gfx90a"}, "bfloat16"),
        ("tpu", {}, "bfloat16"),
    ],
)
def test_precision_follows_the_compute_capability(platform, attributes, expected):
    device = types.SimpleNamespace(platform=platform, **attributes)
    assert hardware.select_precision(device) == expected


@pytest.mark.parametrize(
    ("plugin_versions", "visible_devices", "expected_cause"),
    [
        ({}, "0", "plugin is not installed"),
        ({"jax-cuda12-plugin": "0.7.2"}, "0", "jax-cuda12-plugin 0.7.2 does not match jaxlib"),
        ({"jax-cuda13-plugin": jax.lib.__version__}, "0", "failed to initialize"),
        ({}, "", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_cpu_fallback_is_diagnosed_by_cause(
    unused_gpu, monkeypatch, plugin_versions, visible_devices, expected_cause
):
    monkeypatch.setattr(hardware, "_get_cuda_plugin_versions", lambda: plugin_versions)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    diagnosis = hardware.diagnose_cpu_fallback()
    assert "Tesla T4" in diagnosis and expected_cause in diagnosis


def test_requested_cpu_is_not_a_fallback(unused_gpu):
    jax.config.update("jax_platforms", "cpu")
    assert hardware.diagnose_cpu_fallback() is None


def test_job_without_an_allocated_gpu_is_not_a_fallback(unused_gpu):
    unused_gpu.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    assert hardware.diagnose_cpu_fallback() is None


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "2"}, [0, 1, 2, 3]),
        ({"SLURM_NTASKS": "8"}, None),
        ({"SLURM_NTASKS": "8", "CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"SLURM_NTASKS": "4", "SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        ({"SLURM_NTASKS": "2", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({}, None),
    ],
)
def test_slurm_task_takes_every_gpu_that_it_does_not_share(monkeypatch, environment, expected):
    two_nodes = {"SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    monkeypatch.setattr(os, "environ", two_nodes | environment)
    assert distributed.get_slurm_gpu_indices() == expected


def select_decoder_in_subprocess(**environment):
    script = (
        "from dcmil_jax.config import RuntimeConfig\n"
        "from dcmil_jax.tiles.decoding import select_decoder\n"
        "print(select_decoder(RuntimeConfig()), select_decoder(RuntimeConfig()))"
    )
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )


def test_broken_tensorflow_logs_one_line_and_selects_threads(tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "import os\nos.write(2, b'native output\\n')\nraise AttributeError('_ARRAY_API\\ndetail')"
    )
    process = select_decoder_in_subprocess(PYTHONPATH=str(tmp_path))
    assert process.stdout.split() == ["threads"] * 2
    (line,) = process.stderr.splitlines()
    assert "AttributeError: _ARRAY_API" in line


def test_tensorflow_imports_without_output():
    pytest.importorskip("tensorflow")
    process = select_decoder_in_subprocess()
    assert (process.stdout.split(), process.stderr) == (["tfdata"] * 2, "")
