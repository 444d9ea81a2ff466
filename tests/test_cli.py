import os
import subprocess
import sys

import pandas as pd
import pytest

from dcmil_jax import cli
from dcmil_jax.commands.settings import COMMANDS


def test_help_imports_no_heavy_library():
    script = (
        "import sys; from dcmil_jax.cli import main; main(['run', '--help']); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "--folds=5" in words
    assert not {"jax", "numpy", "pandas", "tensorflow"} & set(words)


def test_help_lists_a_dozen_main_flags_and_every_other_flag_once():
    text = cli.format_command_help("run")
    main_section = text.split("\n\n")[1]
    assert main_section.startswith("Main flags.") and main_section.count("\n  --") == 12
    assert text.count("\n  --") == len(COMMANDS["run"].get_options())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--fodls=3"], "Did you mean: folds"),
        (["run", "--clinical=."], "exactly one of --slides, --tiles, --features"),
        (["cohort", "--clinical=absent.csv"], "--clinical: absent.csv does not exist"),
        (["cohort", "table.csv"], "Unexpected 'table.csv'"),
        (["demo", "--batch_size=1"], "--batch_size must be at least 2"),
        (["demo", "--folds=2.5"], "--folds must be an integer"),
        (["demo", "--learning_rate=nan"], "--learning_rate must be above 0"),
        (["demo", "--ties=exact"], "one of efron, breslow"),
        (["train"], "Expected a command"),
    ],
)
def test_invalid_flags_exit_with_one_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        cli.main(arguments)
    assert message in exit_info.value.code
    assert not list(tmp_path.iterdir())


def test_flag_file_may_hold_the_flags_of_other_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"patient_id": range(40), "time_days": range(50, 4050, 100), "event": 1})
    table.to_csv("clinical.csv", index=False)
    (tmp_path / "study.flags").write_text("# A comment\n--folds=4\n--nocontrast\n")
    cli.main(["cohort", "--flagfile=study.flags", "--clinical=clinical.csv"])
    assert set(pd.read_csv("out/splits.csv")["fold"]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("is_distributed", "expected"), [(False, "/cache/dcmil-jax"), (True, None)]
)
def test_compilation_cache_defaults_to_the_home_directory_for_one_process_only(
    monkeypatch, is_distributed, expected
):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": "/cache"})
    cli.configure_environment(is_distributed)
    assert os.environ.get("JAX_COMPILATION_CACHE_DIR") == expected


def test_help_exits_quietly_when_the_pipe_is_closed():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        command = [sys.executable, "-m", "dcmil_jax", "run", "--help"]
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (0, b"")
