"""The benchmark and `run --tiles` work from a checkout without the optional libraries.

These tests use only the command line and the documented files.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
MINIMAL_PYTHON = REPOSITORY_ROOT / ".venv-minimal/bin/python"
PATIENT_COUNT = 32
TIMEOUT_SECONDS = 600
# The GPU hosts have PyTorch, but the benchmark must also work without its baseline.
BLOCKED_MODULES = (
    *("tensorflow", "tensorflow_datasets", "openslide", "sksurv", "imagecodecs"),
    *("openpyxl", "torch"),
)
# Both `import` and `importlib.util.find_spec` behave as if the modules were not installed.
SITECUSTOMIZE_SOURCE = f"""
import sys
from importlib.machinery import PathFinder

class BlockingPathFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {BLOCKED_MODULES!r} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = BlockingPathFinder
"""


@dataclasses.dataclass(frozen=True)
class Interpreter:
    executable: str | Path
    environment_overrides: dict[str, str] = dataclasses.field(default_factory=dict)

    def run_command(self, *arguments):
        """Returns the standard output of `python ARGUMENTS`, run in the checkout on the CPU."""
        process = subprocess.run(
            [self.executable, *arguments],
            cwd=REPOSITORY_ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | self.environment_overrides,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout


@pytest.fixture(scope="module", params=["blocked_imports", "python_3_12"])
def interpreter(request, tmp_path_factory):
    if request.param == "blocked_imports":
        directory = tmp_path_factory.mktemp("sitecustomize")
        (directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
        return Interpreter(sys.executable, {"PYTHONPATH": str(directory)})
    if not (MINIMAL_PYTHON.exists() and (MINIMAL_PYTHON.parents[1] / "installed").exists()):
        pytest.skip(".venv-minimal is absent: `make minimal-environment` builds it on Python 3.12")
    minimal_interpreter = Interpreter(MINIMAL_PYTHON, {"PYTHONPATH": ""})
    code = "import sys, jax.version; print(sys.version_info[:2], jax.version.__version__)"
    assert minimal_interpreter.run_command("-c", code).startswith("(3, 12) 0.11.")
    return minimal_interpreter


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    """Holds `clinical.csv` and the tile store `store`, which is written with all libraries."""
    directory = tmp_path_factory.mktemp("cohort")
    (directory / "slides").mkdir()
    rng = np.random.default_rng(0)
    patient_ids = [f"patient{index:02d}" for index in range(PATIENT_COUNT)]
    for patient_id in patient_ids:
        pixels = np.full((256, 256, 3), 245, np.uint8)
        pixels[64:192, 64:192] = rng.integers((170, 80, 150), (220, 130, 200), (128, 128, 3))
        path = directory / "slides" / f"{patient_id}.tif"
        tifffile.imwrite(path, pixels, tile=(64, 64), photometric="rgb")
    outcomes = {
        "patient_id": patient_ids,
        "time_days": np.linspace(100, 2200, PATIENT_COUNT, dtype=int),
        "event": [int(index % 8 != 7) for index in range(PATIENT_COUNT)],
    }
    pd.DataFrame(outcomes).to_csv(directory / "clinical.csv", index=False)
    Interpreter(sys.executable).run_command(
        *("-m", "dcmil_jax", "tile", f"--slides={directory / 'slides'}", "--slide_mpp=0.5"),
        *("--tile_px=32", "--magnifications=1", f"--out={directory / 'store'}"),
    )
    return directory


def test_optional_libraries_cannot_be_imported(interpreter):
    code = f"import importlib.util as u; print(*filter(u.find_spec, {BLOCKED_MODULES!r}))"
    assert interpreter.run_command("-c", code).split() == []


def test_run_trains_from_a_tile_store(interpreter, cohort_directory, tmp_path):
    interpreter.run_command(
        *("-m", "dcmil_jax", "run", f"--clinical={cohort_directory / 'clinical.csv'}"),
        *(f"--tiles={cohort_directory / 'store'}", f"--out={tmp_path}"),
        *("--width=2", "--instance_size=4", "--folds=2", "--rotations=1"),
        *("--encoder_epochs=1", "--encoder_batch_size=8", "--epochs=1"),
    )
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert len(predictions) == PATIENT_COUNT
    assert np.isfinite(predictions["risk"]).all()
    assert json.loads((tmp_path / "model/model.json").read_text())


def test_benchmark_measures_rows_or_names_the_missing_library(interpreter, tmp_path):
    # The stages that train or encode compile the full-width networks, which takes minutes.
    interpreter.run_command(
        *("-m", "experiments.benchmark", "--sizes=tiny", "--stages=feeds,tiling"),
        f"--out={tmp_path}",
    )
    table = pd.read_csv(tmp_path / "benchmark.csv")
    decoding_rows = table[table["stage"].str.startswith("Decode")]
    tiling_rows = table[table["stage"].str.startswith("Tiling")]
    assert not decoding_rows.empty and not tiling_rows.empty
    assert (decoding_rows["other"] > 0).all()
    assert decoding_rows["note"].str.contains("tensorflow is not installed").all()
    assert tiling_rows["note"].str.contains("openslide is not installed").all()
