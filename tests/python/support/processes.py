"""Runs code in a new Python process, for tests of what a process does only once."""

import os
import subprocess
import sys


def python(code, prefix=(), **variables):
    """Runs the code and returns what it printed. OMP_NUM_THREADS is not inherited."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [*prefix, sys.executable, "-c", code]
    result = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=200
    )
    if result.returncode != 0:
        raise ChildProcessError(f"status {result.returncode}: {result.stderr}")
    return result.stdout.strip()
