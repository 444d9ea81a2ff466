"""Executes the notebook's cells in this process, with real subprocesses and no installation."""

import html
import json
import os
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
NOTEBOOK = json.loads((REPOSITORY_ROOT / "experiments" / "notebook.ipynb").read_bytes())
CODE_CELLS = {
    cell["id"]: "".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"
}


class Kernel:
    """A namespace for the notebook's cells, which records the objects passed to `display`."""

    def __init__(self):
        self.namespace = {}
        self.displayed = []

    def run_cells(self, *cell_ids):
        for cell_id in cell_ids:
            exec(compile(CODE_CELLS[cell_id], cell_id, "exec"), self.namespace)

    def load_definitions(self, **parameters):
        """Overrides `parameters`, runs the cells before `install`, and returns their names."""
        self.run_cells("parameters")
        assert parameters.keys() <= self.namespace.keys()
        self.namespace |= parameters
        self.run_cells("subprocess", "drive", "install-functions")
        return types.SimpleNamespace(**self.namespace)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """A kernel in an empty working directory, with `tmp_path/bin` first on PATH."""
    kernel = Kernel()
    display_module = types.SimpleNamespace(HTML=str, display=kernel.displayed.append)
    monkeypatch.setitem(sys.modules, "IPython.display", display_module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("JAX_PLATFORMS", "COLAB_TPU_1VM", "TPU_ACCELERATOR_TYPE"):
        monkeypatch.delenv(name, raising=False)
    return kernel


@pytest.fixture
def colab(monkeypatch):
    """A stub of `google.colab` that records the calls to `drive`."""
    calls = []
    drive = types.SimpleNamespace(
        mount=lambda mount_point: calls.append("mount"),
        flush_and_unmount=lambda: calls.append("flush"),
    )
    module = types.SimpleNamespace(drive=drive, files=types.SimpleNamespace(), calls=calls)
    monkeypatch.setitem(sys.modules, "google.colab", module)
    return module


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "my checkout"
    for name in ("dcmil_jax/__init__.py", "requirements.txt", "setup.cfg", "build/stale.py"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"# {name}\n")
    return directory


def write_executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def environment_directory(tmp_path):
    """An environment whose `python` and `dcmil` run this interpreter on this checkout."""
    directory = tmp_path / "environment"
    python, repository_root = shlex.quote(sys.executable), shlex.quote(str(REPOSITORY_ROOT))
    write_executable(directory / "bin" / "python", f'exec {python} "$@"')
    script = f'cd {repository_root} && exec {python} -m dcmil_jax "$@"'
    write_executable(directory / "bin" / "dcmil", script)
    return directory


def write_feature_cohort(directory, patient_count, seed):
    """Writes bags in which the first feature of every instance increases with the hazard."""
    rng = np.random.default_rng(seed)
    (directory / "features").mkdir(parents=True)
    patient_ids = [f"{directory.name[0]}{index:03d}" for index in range(patient_count)]
    log_hazards = 2 * rng.normal(size=patient_count)
    for patient_id, log_hazard in zip(patient_ids, log_hazards, strict=True):
        instances = rng.normal(size=(4, 6)) + log_hazard * np.eye(6)[0]
        np.save(directory / "features" / f"{patient_id}.npy", instances)
    event_times = rng.exponential(1000 / np.exp(log_hazards))
    censoring_times = rng.uniform(500, 4000, patient_count)
    outcomes = {
        "patient_id": patient_ids,
        "time_days": np.ceil(np.minimum(event_times, censoring_times)),
        "event": (event_times < censoring_times).astype(int),
    }
    pd.DataFrame(outcomes).to_csv(directory / "clinical.csv", index=False)
    return patient_ids


def test_all_cells_train_on_features_and_validate_on_new_patients(
    kernel, environment_directory, tmp_path, monkeypatch
):
    training_directory, new_directory = tmp_path / "training; $data", tmp_path / "new data"
    write_feature_cohort(training_directory, 48, seed=0)
    new_patient_ids = write_feature_cohort(new_directory, 24, seed=1)
    # Either variable breaks dcmil if the subprocess inherits it.
    (tmp_path / "kernel_packages").mkdir()
    (tmp_path / "kernel_packages" / "numpy.py").write_text("raise ImportError('kernel numpy')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "kernel_packages"))
    monkeypatch.setenv("MPLBACKEND", "kernel_backend")

    kernel.run_cells("parameters")
    kernel.namespace |= {
        "EXISTING_ENVIRONMENT": str(environment_directory),
        "ACCELERATOR": "cpu",
        "CLINICAL": str(training_directory / "clinical.csv"),
        "FEATURES": str(training_directory / "features"),
        "TRAINING_FLAGS": ["--folds=2", "--epochs=2", "--rotations=1"],
        "NEW_CLINICAL": str(new_directory / "clinical.csv"),
        "NEW_FEATURES": str(new_directory / "features"),
    }
    kernel.run_cells(*list(CODE_CELLS)[1:])

    output_directory = tmp_path / "out" / "notebook"
    _, study_report, prediction_table, validation_report = kernel.displayed
    for name, markup in (("study", study_report), ("predictions", validation_report)):
        report = (output_directory / name / "report.html").read_text(encoding="utf-8")
        assert f'srcdoc="{html.escape(report)}"' in markup
    metrics = json.loads((output_directory / "study" / "metrics.json").read_bytes())
    assert len(metrics["c_index"]["folds"]) == 2
    predictions = pd.read_csv(output_directory / "predictions" / "predictions.csv")
    assert sorted(predictions["patient_id"]) == new_patient_ids
    displayed_ids = [row.split("</td>")[0] for row in prediction_table.split("<tr><td>")[2:]]
    assert displayed_ids == list(predictions.nlargest(10, "risk")["patient_id"])


@pytest.mark.parametrize(
    ("parameters", "expected_arguments"),
    [
        ({}, "demo --out={local_directory}/demo"),
        (
            {"CLINICAL": "c.csv", "SLIDES": "slides", "TRAINING_FLAGS": ["--folds=2"]},
            "run --folds=2 --clinical=c.csv --slides=slides "
            "--out=/content/drive/MyDrive/dcmil/study",
        ),
    ],
)
def test_drive_stores_the_study_but_not_the_demo(
    kernel, colab, tmp_path, capsys, parameters, expected_arguments
):
    write_executable(tmp_path / "bin" / "dcmil", 'echo "received $*"')
    notebook = kernel.load_definitions(
        USE_GOOGLE_DRIVE=True, EXISTING_ENVIRONMENT=str(tmp_path), ACCELERATOR="cpu", **parameters
    )
    kernel.run_cells("install", "demo", "study", "flush")
    received = [line for line in capsys.readouterr().out.splitlines() if line.startswith("rec")]
    expected_arguments = expected_arguments.format(local_directory=notebook.local_directory)
    assert received == ["received --version", f"received {expected_arguments}"]
    assert colab.calls == ["mount", "flush", "mount"]


def test_drive_outside_colab_raises(kernel):
    with pytest.raises(ValueError, match="requires Colab"):
        kernel.load_definitions(USE_GOOGLE_DRIVE=True)


@pytest.mark.parametrize(
    ("nvidia_smi_script", "variables", "expected_accelerator"),
    [
        ("echo '580.82.07, 7.5'", {"COLAB_TPU_1VM": ""}, "cuda13"),
        ("echo '550.54.15, 7.5'", {}, "cuda12"),
        ("echo '580.82.07, 9.0'; echo '580.82.07, 7.0'", {}, "cuda12"),
        ("echo '580.82.07, 7.5'", {"JAX_PLATFORMS": "cpu"}, "cpu"),
        ("echo 'NVIDIA-SMI has failed'; exit 9", {}, "cpu"),
        ("exit 9", {"COLAB_TPU_1VM": "1"}, "tpu"),
    ],
)
def test_detect_accelerator_uses_driver_version_and_compute_capability(
    kernel, tmp_path, monkeypatch, nvidia_smi_script, variables, expected_accelerator
):
    write_executable(tmp_path / "bin" / "nvidia-smi", nvidia_smi_script)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert kernel.load_definitions().detect_accelerator() == expected_accelerator


def test_device_cell_raises_when_jax_falls_back_to_cpu(
    kernel, environment_directory, monkeypatch, capsys
):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    kernel.load_definitions()
    kernel.namespace |= {"accelerator": "cuda13", "environment_directory": environment_directory}
    with pytest.raises(RuntimeError, match="exited with status 1"):
        kernel.run_cells("device")
    assert "Expected a cuda13 device" in capsys.readouterr().out


def test_library_path_keeps_the_driver_and_drops_the_toolkit(kernel, tmp_path, monkeypatch):
    for library in (tmp_path / "driver" / "libcuda.so.1", tmp_path / "toolkit" / "libcublas.so.12"):
        library.parent.mkdir()
        library.touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/toolkit:{tmp_path}/driver")
    variables = kernel.load_definitions().get_subprocess_variables()
    assert variables["LD_LIBRARY_PATH"] == f"{tmp_path}/driver"


def test_run_command_streams_partial_lines_and_kills_the_process_on_interrupt(kernel):
    process_ids = []

    def interrupt_on_output(text, **options):
        process_ids.append(int(text))
        raise KeyboardInterrupt

    notebook = kernel.load_definitions()
    kernel.namespace["print"] = interrupt_on_output
    script = "import os, time; print(os.getpid(), end=''); time.sleep(30); os.mkdir('completed')"
    with pytest.raises(KeyboardInterrupt):
        notebook.run_command(sys.executable, "-c", script)
    with pytest.raises(ProcessLookupError):
        os.kill(process_ids[0], 0)
    assert not Path("completed").exists()


@pytest.mark.parametrize("source_kind", ["directory", "zip", "gztar", "git"])
def test_fetch_source_returns_a_copy_of_the_project(kernel, checkout, tmp_path, source_kind):
    source = str(checkout)
    if source_kind == "git":
        git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add files"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)
        source = f"git+{checkout.as_uri()}"
    elif source_kind != "directory":
        source = shutil.make_archive("archive", source_kind, tmp_path, checkout.name)
    project_root = kernel.load_definitions().fetch_source(source, tmp_path / "destination")
    assert project_root.is_relative_to(tmp_path / "destination")
    for name in ("dcmil_jax/__init__.py", "requirements.txt", "setup.cfg"):
        assert (project_root / name).read_text() == f"# {name}\n"
    if source_kind == "directory":
        assert not (project_root / "build").exists()


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [("", "SOURCE is empty"), ("dcmil-jax", "is not a dcmil-jax checkout")],
)
def test_install_without_a_valid_source_raises(kernel, source, expected_message):
    kernel.load_definitions(SOURCE=source, ACCELERATOR="cpu")
    with pytest.raises(ValueError, match=expected_message):
        kernel.run_cells("install")


def test_resolve_source_prompts_for_an_upload_in_colab(kernel, colab):
    colab.files.upload = lambda: {"dcmil-jax.zip": b""}
    assert kernel.load_definitions().resolve_source() == "dcmil-jax.zip"


def test_install_targets_a_separate_environment_with_the_pinned_versions(
    kernel, checkout, tmp_path, monkeypatch, capsys
):
    script = """[ "$1" = --version ] && echo 'uv 0.9.0' || {
        test -f "${1#--directory=}/requirements.txt" || exit 1
        shift; echo "$*$UV_SYSTEM_PYTHON$UV_CONSTRAINT"; }"""
    write_executable(tmp_path / "bin" / "uv", script)
    monkeypatch.setenv("UV_SYSTEM_PYTHON", "true")
    monkeypatch.setenv("UV_CONSTRAINT", "kernel-constraints.txt")
    monkeypatch.chdir(checkout / "build")
    notebook = kernel.load_definitions()
    capsys.readouterr()

    directory = notebook.install_environment("cuda12")

    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert directory.is_relative_to(tmp_path / "cache")
    assert capsys.readouterr().out.splitlines() == [
        f"venv --clear --python={python_version} {directory}",
        f"pip install --reinstall-package=dcmil-jax --python={directory}/bin/python "
        "--constraints=requirements.txt .[cuda12]",
    ]
