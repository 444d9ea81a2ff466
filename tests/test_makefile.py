"""How `make` selects its Python, and that the version files agree."""

import configparser
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def write_python_launcher(path):
    write_script(path, f'exec "{sys.executable}" "$@"')


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose `bin`, the only directory on PATH, has a pyenv shim that fails."""
    if not shutil.which("make"):
        pytest.skip("make is not installed")
    for name in ("Makefile", "setup.cfg", "requirements.txt"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text(PYTHON_VERSION)
    write_script(tmp_path / f"bin/python{PYTHON_VERSION}", "exit 127")
    (tmp_path / "bin/cat").symlink_to(shutil.which("cat"))
    return tmp_path


def run_make(checkout, *arguments):
    return subprocess.run(
        [shutil.which("make"), "--dry-run", *arguments],
        cwd=checkout,
        env={"PATH": str(checkout / "bin")},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("source", ["python3", "uv", "pyenv", "PYTHON"])
def test_make_finds_python_behind_a_failing_shim(checkout, source):
    python_path = checkout / f"pyenv root/versions/{PYTHON_VERSION}.1/bin/python"
    write_python_launcher(checkout / "bin/python3" if source == "python3" else python_path)
    if source == "uv":
        write_script(checkout / "bin/uv", f'echo "{python_path}"')
    if source == "pyenv":
        write_script(checkout / "bin/pyenv", f'echo "{checkout}/pyenv root"')
    process = run_make(checkout, "demo", *([f"PYTHON={python_path}"] if source == "PYTHON" else []))
    assert f'"{sys.executable}" -m venv' in process.stdout, process.stderr
    assert "[dev]" not in process.stdout


def test_make_prints_one_line_when_only_another_version_is_installed(checkout):
    write_python_launcher(checkout / "bin/python3")
    (checkout / ".python-version").write_text("3.99")
    process = run_make(checkout, "demo")
    (message,) = process.stderr.splitlines()
    assert process.returncode != 0
    assert "Python 3.99 was not found" in message and "uv python install 3.99" in message


@pytest.mark.parametrize("is_stale", [False, True])
def test_make_recreates_only_a_stale_environment(checkout, is_stale):
    write_python_launcher(checkout / "bin/python3")
    write_python_launcher(checkout / ".venv/bin/python")
    if is_stale:
        write_script(checkout / ".venv/bin/python", "exit 1")
    for name in ("pyvenv.cfg", "bin/pip3", "dev-installed"):
        (checkout / ".venv" / name).touch()
    commands = run_make(checkout, "test").stdout
    assert "pytest" in commands
    assert ("-m venv --clear" in commands) == ("pip install" in commands) == is_stale


def test_minimal_environment_is_skipped_without_its_python(checkout):
    process = run_make(checkout, "minimal-environment")
    assert process.returncode == 0 and "will be skipped" in process.stdout


def test_every_dependency_is_pinned_within_its_range():
    lines = (REPOSITORY_ROOT / "requirements.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    versions_by_name = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY_ROOT / "setup.cfg")
    declarations = setup["options"]["install_requires"] + setup["options.extras_require"]["dev"]
    for requirement in map(Requirement, filter(None, declarations.splitlines())):
        assert versions_by_name[requirement.name] in requirement.specifier
