import errno
import logging
import resource
import signal
import sys

import numpy as np
import pytest

from dcmil_jax.runtime import files
from dcmil_jax.runtime.checkpoints import CheckpointManager, load_pytree, save_pytree


@pytest.fixture
def full_disk():
    """Limits the size of every file to 16 MiB."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, original_limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    signal.signal(signal.SIGXFSZ, original_handler)


def test_failed_save_raises_os_error_and_keeps_the_previous_checkpoint(tmp_path, full_disk):
    manager = CheckpointManager(tmp_path, total_count=9)
    manager.save(1, [np.ones(2)])
    with pytest.raises(OSError, match="File too large") as error:
        manager.save(2, [np.random.default_rng(0).random(2**22)])
    assert error.value.errno == errno.EFBIG
    resumed_manager = CheckpointManager(tmp_path, total_count=9)
    assert resumed_manager.completed_count == 1
    np.testing.assert_array_equal(resumed_manager.restore([0]), [np.ones(2)])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_failed_save_prints_nothing_and_keeps_only_the_previous_tree(
    tmp_path, full_disk, capfd, caplog
):
    original_hook, rng = sys.unraisablehook, np.random.default_rng(0)
    for value in (0, 1):
        save_pytree(tmp_path / "tree", {"value": np.full(2, value)})
    with pytest.raises(OSError, match="File too large"):
        save_pytree(tmp_path / "tree", [rng.random(size) for size in [2**22] + [2**16] * 20])
    assert not capfd.readouterr().err and not caplog.records
    assert sys.unraisablehook is original_hook and not logging.getLogger("absl").filters
    assert [path.name for path in tmp_path.iterdir()] == ["tree"]
    assert load_pytree(tmp_path / "tree")["value"].tolist() == [1, 1]


def test_failed_write_keeps_the_previous_file_and_no_partial_file(tmp_path, full_disk):
    files.write_json(tmp_path / "a.json", 1)
    with pytest.raises(OSError, match="File too large"):
        files.write_json(tmp_path / "a.json", "x" * 2**25)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1\n"]
