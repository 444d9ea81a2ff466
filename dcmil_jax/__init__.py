"""DC-MIL in JAX: cancer survival from whole slide images.

Each `dcmil` command is a function here, with the flags as keyword arguments:

    result = dcmil_jax.run(clinical="clinical.csv", slides="slides/", out="study")
"""

import importlib
from typing import TYPE_CHECKING, Any

from dcmil_jax.errors import InputError
from dcmil_jax.runtime import source_hash  # noqa: F401 It records the source files as imported.

if TYPE_CHECKING:
    from dcmil_jax import losses, models
    from dcmil_jax.commands.cohort import cohort
    from dcmil_jax.commands.compare import compare
    from dcmil_jax.commands.demo import demo
    from dcmil_jax.commands.encode import encode
    from dcmil_jax.commands.explain import explain
    from dcmil_jax.commands.import_reference import import_reference
    from dcmil_jax.commands.predict import predict
    from dcmil_jax.commands.run import run
    from dcmil_jax.commands.tile import tile
    from dcmil_jax.pipeline.saved_model import load_model, save_model

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "cohort",
    "compare",
    "demo",
    "encode",
    "explain",
    "import_reference",
    "load_model",
    "losses",
    "models",
    "predict",
    "run",
    "save_model",
    "tile",
]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `dcmil --help` does not import JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("losses", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    module_name = "pipeline.saved_model" if name.endswith("_model") else f"commands.{name}"
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__
