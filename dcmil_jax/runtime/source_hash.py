"""Hashes of source code, so that cached work is reused only under the code that computed it.

Importing this module records the state of the package's files. It imports only the standard
library, so that it can precede every other module.
"""

import contextlib
import hashlib
import inspect
import sys
import sysconfig
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PACKAGE_NAME = __name__.partition(".")[0]


class _FileState(NamedTuple):
    content_hash: str
    modification_time_ns: int


def _read_file_state(path: Path) -> _FileState:
    source = path.read_bytes().replace(b"\r\n", b"\n")  # Git may convert line endings.
    return _FileState(hashlib.sha256(source).hexdigest(), path.stat().st_mtime_ns)


def _read_package_states() -> dict[str, _FileState]:
    """Returns the state of each module by relative path. Editors' hidden files are omitted."""
    paths = (path.relative_to(_PACKAGE_DIRECTORY) for path in _PACKAGE_DIRECTORY.rglob("*.py"))
    return {
        path.as_posix(): _read_file_state(_PACKAGE_DIRECTORY / path)
        for path in paths
        if not any(part.startswith(".") for part in path.parts)
    }


_INITIAL_STATES = _read_package_states()
_initial_states_by_definition: weakref.WeakKeyDictionary[Any, _FileState] = (
    weakref.WeakKeyDictionary()
)
_specs_by_module: dict[str, list[Any]] = {}


def hash_source(*relative_paths: str) -> str:
    """Returns 16 hex digits that hash the package's .py files at or below `relative_paths`.

    The result does not depend on the machine, the Python version or the install location. If one
    of those files changed after the package was imported, this process may be running either
    version, so the result differs from that of a new process under either.

    >>> hash_source("losses.py", "models") == hash_source("models/", "losses.py")
    True
    """
    current_states = _read_package_states()
    selected_names = set()
    for relative_path in relative_paths:
        names = {
            name
            for name in _INITIAL_STATES | current_states
            if Path(name).is_relative_to(relative_path)
        }
        if not names:
            raise ValueError(f"There is no .py file at {_PACKAGE_DIRECTORY / relative_path}.")
        selected_names |= names
    parts = []
    for name in sorted(selected_names):
        module_path = name.removesuffix(".py").removesuffix("/__init__")
        module_name = f"{_PACKAGE_NAME}.{module_path.replace('/', '.')}"
        states = _INITIAL_STATES.get(name), current_states.get(name)
        parts += [name, _describe_version(*states, module_name)]
    return _hash_strings(parts)


def hash_component_source(component: object) -> str:
    """Returns 16 hex digits that hash the source of a class, a function or an object's class.

    The source is the whole defining file, or in a notebook the text of the class or its methods.
    Base classes count too, unless they are installed libraries' or this package's. The result is a
    constant if Python finds no source. A file that changes after the first call with `component`
    is treated as in `hash_source`.
    """
    is_definition = inspect.isclass(component) or inspect.isfunction(component)
    definition: Any = component if is_definition else type(component)
    bases = [base for base in getattr(definition, "__mro__", ())[1:] if not _is_library_class(base)]
    return _hash_strings(filter(None, map(_describe_definition, [definition, *bases])))


def _describe_version(
    initial_state: _FileState | None, current_state: _FileState | None, module_name: str
) -> str:
    """Returns the content hash of an unchanged file, and else text that no unchanged file has."""
    if initial_state and initial_state == current_state:
        return initial_state.content_hash
    # `importlib.reload` replaces `__spec__`, so the count distinguishes the reloaded versions.
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    specs = _specs_by_module.setdefault(module_name, [])
    if not specs or specs[-1] is not spec:
        specs.append(spec)
    return f"{initial_state} changed to {current_state}, load {len(specs)}"


def _get_source_path(definition: Any) -> Path | None:
    file_name = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return Path(file_name) if file_name and Path(file_name).is_file() else None


def _is_library_class(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in {_PACKAGE_NAME, *sys.stdlib_module_names}:
        return True
    path = _get_source_path(cls)
    return path is not None and any(
        path.is_relative_to(sysconfig.get_path(name)) for name in ("purelib", "platlib")
    )


def _describe_definition(definition: Any) -> str:
    if path := _get_source_path(definition):
        state = _read_file_state(path)
        initial_state = _initial_states_by_definition.setdefault(definition, state)
        return _describe_version(initial_state, state, definition.__module__)
    # In a notebook, `inspect` finds the source of functions, but usually not that of classes.
    sources = []
    for member in (definition, *vars(definition).values()):
        function = member.fget if isinstance(member, property) else member
        if function and getattr(function, "__module__", None) == definition.__module__:
            with contextlib.suppress(OSError, TypeError):
                sources.append(inspect.getsource(function))
    return "".join(sources)


def _hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(strings).encode()).hexdigest()[:16]
