import importlib.util
import linecache
import sys
import types

import pytest

from dcmil_jax.runtime import source_hash
from dcmil_jax.runtime.source_hash import hash_component_source

SOURCES = {"losses.py": "SIGN = 1\n", "models/network.py": "WIDTH = 2\n", "report.py": ""}
CLASS_SOURCE = "class Model:\n    def compute_risk(self):\n        return {}\n"


@pytest.fixture
def import_package(tmp_path, monkeypatch):
    """Simulates a new process that imports a package of `sources` from the directory `name`."""

    def write_and_import(name, sources=SOURCES):
        for relative_path, source in sources.items():
            path = tmp_path / name / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source.encode())
        monkeypatch.setattr(source_hash, "_PACKAGE_DIRECTORY", tmp_path / name)
        monkeypatch.setattr(source_hash, "_INITIAL_STATES", source_hash._read_package_states())
        return source_hash.hash_source("losses.py", "models")

    return write_and_import


def test_hash_depends_only_on_the_names_and_contents_of_selected_files(import_package):
    expected = import_package("original")
    assert import_package("copy", SOURCES | {"report.py": "1", "models/notes.txt": ""}) == expected
    assert import_package("windows", SOURCES | {"losses.py": "SIGN = 1\r\n"}) == expected
    assert import_package("edited", SOURCES | {"losses.py": "SIGN = -1\n"}) != expected
    assert import_package("extended", SOURCES | {"models/new.py": ""}) != expected


def test_edit_after_import_gives_a_hash_that_no_new_process_has(import_package, tmp_path):
    original_hash = import_package("package")
    (tmp_path / "package/losses.py").write_text("SIGN = -1\n")
    stale_hash = source_hash.hash_source("losses.py", "models")
    assert stale_hash == source_hash.hash_source("losses.py", "models")
    assert len({original_hash, stale_hash, import_package("package", {})}) == 3


def test_path_without_source_raises():
    with pytest.raises(ValueError, match=r"no \.py file at .*model\."):
        source_hash.hash_source("model")


def test_component_hash_follows_its_file_and_its_base_classes(tmp_path, monkeypatch):
    def import_class(name, risk):
        (path := tmp_path / f"{name}.py").write_text(CLASS_SOURCE.format(risk))
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.Model

    original, edited = import_class("original", 1), import_class("edited", -1)
    original_hash, edited_hash = map(hash_component_source, (original, edited))
    assert original_hash == hash_component_source(import_class("duplicate", 1)()) != edited_hash
    subclasses = [type("Subclass", (base,), {}) for base in (original, edited)]
    assert len(set(map(hash_component_source, subclasses))) == 2
    (tmp_path / "original.py").write_text(CLASS_SOURCE.format(-1))
    assert hash_component_source(original) not in (original_hash, edited_hash)


@pytest.mark.parametrize(("has_source", "expected_count"), [(True, 2), (False, 1)])
def test_notebook_class_is_hashed_by_its_methods(monkeypatch, has_source, expected_count):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    hashes = set()
    for risk in (1, -1):
        source, name = CLASS_SOURCE.format(risk), f"<cell {risk}>"
        if has_source:  # IPython registers each cell like this.
            monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), vars(notebook))
        hashes.add(hash_component_source(notebook.Model))
    assert len(hashes) == expected_count
