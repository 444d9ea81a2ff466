import subprocess
import sys
from pathlib import Path


def test_inputs_and_calibrator_import_neither_scikit_survival_nor_matplotlib():
    code = "import sys, dcmil_jax.report.inputs; print({'sksurv', 'matplotlib'} & set(sys.modules))"
    repository_root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=repository_root)
    assert output.strip() == "set()"
