import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys
from concurrent.futures import ThreadPoolExecutor
from dcmil_jax.runtime.allocator import retain_freed_memory

def count_page_faults(_):
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(100 * 2**20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count

retain_freed_memory()
print(*ThreadPoolExecutor(1).map(count_page_faults, range(2)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_second_large_allocation_on_a_thread_reuses_its_pages():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    first_count, second_count = map(int, output.split())
    assert second_count < first_count / 10
