import logging

import jax
import pytest


@pytest.fixture
def count_compilations(caplog):
    """A function that counts the programs compiled in this test with `name` in their name."""
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield lambda name="": sum(
            message.startswith("Compiling") and name in message.split()[1]
            for message in caplog.messages
        )
