import logging
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The test models are tiny, so compiling dominates their time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault(
    "XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE"
)
# The test workers already occupy every core.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
# The tests and the commands that they start share a compilation cache, separate from the user's.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jax")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


@pytest.fixture(scope="session")
def shared():
    """The directory of real public data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the real data, which cannot be committed, is not beside the checkout")
    return SHARED


@pytest.fixture
def unused_gpu(tmp_path, monkeypatch):
    """A mock nvidia-smi that lists a GPU, while JAX is on the CPU without `JAX_PLATFORMS`."""
    import jax

    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho Tesla T4\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    jax.devices()
    original_platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    yield program
    jax.config.update("jax_platforms", original_platforms)


@pytest.fixture(autouse=True)
def restore_logger():
    """Undoes `cli.configure_logging`, which would hide later messages from `caplog`."""
    yield
    logger = logging.getLogger("dcmil_jax")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
