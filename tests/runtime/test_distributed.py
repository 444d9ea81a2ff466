"""SIGTERM and failed saves. Run as a script, this module is one process of a job of two."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import TerminationRequested
from dcmil_jax.runtime import checkpoints, distributed
from dcmil_jax.runtime.progress import create_progress_bar


def send_sigterm_to_process_1():
    if distributed.get_process_index() == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def save_below_a_file(directory):
    with pytest.raises(NotADirectoryError):
        checkpoints.save_pytree(directory / "file" / "tree", [np.ones(2)])


def train_until_terminated(directory):
    manager = checkpoints.CheckpointManager(directory, total_count=1000, poll_interval=5)
    with pytest.raises(TerminationRequested), distributed.defer_termination():
        for step_count in range(1, 1000):
            if step_count == 7:
                send_sigterm_to_process_1()
            if manager.should_save(step_count):
                manager.save(step_count, [np.full(2, step_count)])
                distributed.raise_if_termination_agreed()
    return manager.restore([0])[0].tolist()


def wait_for_termination():
    """Only the request itself ends the loop of process 0, which receives no signal."""
    with pytest.raises(TerminationRequested), create_progress_bar("Tiling", None, "slide") as bar:
        send_sigterm_to_process_1()
        while True:
            time.sleep(0.01)
            bar.update()


def run_process(coordinator, process_index, directory):
    signal.signal(signal.SIGTERM, distributed.request_termination)
    runtime = RuntimeConfig(coordinator=coordinator, processes=2, process_index=process_index)
    distributed.initialize_distributed(runtime)
    save_below_a_file(directory)
    saved_values = train_until_terminated(directory / "checkpoints")
    client = distributed._termination.client
    distributed._termination = distributed._TerminationState(client=client)
    client.key_value_delete(distributed._TERMINATION_DIRECTORY)
    distributed.wait_for_processes()
    wait_for_termination()
    print(json.dumps(saved_values))


def test_two_processes_stop_together_when_one_receives_sigterm(tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, coordinator, str(process_index), tmp_path],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            text=True,
        )
        for process_index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [[10, 10]] * 2


def test_one_process_stops_at_once_unless_termination_is_deferred(monkeypatch):
    monkeypatch.setattr(distributed, "_termination", distributed._TerminationState())
    with pytest.raises(TerminationRequested):
        distributed.request_termination()
    monkeypatch.setattr(distributed, "_termination", distributed._TerminationState())
    is_block_complete = False
    with pytest.raises(TerminationRequested), distributed.defer_termination():
        distributed.request_termination()
        distributed.poll_termination()
        is_block_complete = True
    assert is_block_complete


if __name__ == "__main__":
    run_process(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
