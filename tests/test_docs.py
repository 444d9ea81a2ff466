"""Runs the Python examples of the docs, and validates their commands, flags and links."""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import dcmil_jax
from dcmil_jax.commands.settings import COMMANDS
from dcmil_jax.evaluation.metrics import METRICS
from dcmil_jax.slides.synthetic import write_demo_cohort

ROOT = Path(__file__).parents[1]
PAGE_NAMES = [
    "README.md",
    "CHANGELOG.md",
    "data/README.md",
    *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md"))),
]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
GLOBAL_FLAGS = {"flagfile", "help", "version"}


def read_page(page_name):
    return (ROOT / page_name).read_text(encoding="utf-8")


def find_python_examples(text):
    """Returns each example, preceded by blank lines so that tracebacks give the page's lines."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in CODE_BLOCK.finditer(text)
        if match[1] == "python"
    ]


def find_command_lines(text):
    """Returns the arguments of each `dcmil` command in a shell block or in inline code."""
    snippets = re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text))
    for language, code in CODE_BLOCK.findall(text):
        if language == "sh":
            snippets += code.replace("\\\n", " ").splitlines()
    pattern = re.compile(r"(?:^|\s)(?:dcmil|-m dcmil_jax)\s+(.+)", re.DOTALL)
    matches = filter(None, map(pattern.search, snippets))
    return [shlex.split(match[1], comments=True) for match in matches]


def find_argument_errors(arguments):
    """Returns the unknown command, or the flags that the command does not take."""
    command_name, flag_names = arguments[0], set(GLOBAL_FLAGS)
    if command_name in COMMANDS:
        for option in COMMANDS[command_name].get_options():
            flag_names.add(option.name)
            if option.value_type is bool:
                flag_names.add(f"no{option.name}")
    elif command_name != "COMMAND" and not command_name.startswith("--"):
        return [command_name]
    flags = [argument for argument in arguments if argument.startswith("--")]
    return [flag for flag in flags if flag[2:].partition("=")[0] not in flag_names]


def find_anchors(text):
    """Returns the anchors that GitHub derives from the headings."""
    headings = re.findall(r"^#+ (.+)$", CODE_BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page_path):
    text = CODE_BLOCK.sub("", page_path.read_text(encoding="utf-8"))
    broken_links = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", text):
        relative_path, _, anchor = link.partition("#")
        target = page_path.parent / relative_path if relative_path else page_path
        if not target.exists() or (
            anchor and anchor not in find_anchors(target.read_text(encoding="utf-8"))
        ):
            broken_links.append(link)
    return broken_links


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """Small inputs and a finished study, under the names that the examples use."""
    directory = tmp_path_factory.mktemp("docs")
    write_demo_cohort(directory, patient_count=60, seed=2, size=(256, 200))
    slide_paths = sorted((directory / "slides").iterdir())
    rng = np.random.default_rng(0)
    feature_paths = [f"features/{path.stem}.npy" for path in slide_paths]
    for relative_path in (*feature_paths, "new_features/N001.npy", "new_features/N002.npy"):
        (directory / relative_path).parent.mkdir(exist_ok=True)
        np.save(directory / relative_path, rng.normal(size=(4, 6)))
    (directory / "new_slides").mkdir()
    shutil.copy(slide_paths[0], directory / "new_slides" / "N001.svs")
    dcmil_jax.run(
        clinical=directory / "clinical.csv",
        slides=directory / "slides",
        tile_px=64,
        tile_features="pixels",
        model="ridge",
        folds=2,
        rotations=1,
        feed="threads",
        out=directory / "study",
    )
    (directory / "baseline").mkdir()
    shutil.copy(directory / "study" / "fold_predictions.csv", directory / "baseline")
    return directory


@pytest.fixture
def restore_metrics():
    original_metrics = list(METRICS)
    yield
    METRICS[:] = original_metrics


@pytest.mark.parametrize(
    "page_name", [name for name in PAGE_NAMES if find_python_examples(read_page(name))]
)
def test_python_examples_run(page_name, example_directory, restore_metrics, monkeypatch):
    monkeypatch.chdir(example_directory)
    namespace = {"__name__": "__main__"}  # The examples of one page build on each other.
    for code in find_python_examples(read_page(page_name)):
        if "tfds_builder" in code and not importlib.util.find_spec("tensorflow"):
            continue
        exec(compile(code, ROOT / page_name, "exec"), namespace)


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_command_lines_use_existing_commands_and_flags(page_name):
    command_lines = find_command_lines(read_page(page_name))
    assert [arguments for arguments in command_lines if find_argument_errors(arguments)] == []


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_relative_links_and_anchors_resolve(page_name):
    assert find_broken_links(ROOT / page_name) == []


def test_readme_links_to_every_page():
    readme = read_page("README.md")
    assert [name for name in PAGE_NAMES[1:] if f"]({name})" not in readme] == []


def test_unknown_commands_and_flags_are_detected():
    text = "`dcmil train`\n```sh\nsrun dcmil tile --slides=x \\\n --folds=3  # --comment\n```\n"
    assert list(map(find_argument_errors, find_command_lines(text))) == [["train"], ["--folds=3"]]


def test_missing_files_and_anchors_are_detected(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# A user's page\n[a](#a-users-page) [b](#absent) [c](absent.md)\n")
    assert find_broken_links(path) == ["#absent", "absent.md"]
