import os
import subprocess
import sys

import pytest

LOSSY = {"SPINWIRE_FABRIC": "udp", "SPINWIRE_FAULTS": "loss=2%", "SPINWIRE_LOG": "error"}


@pytest.fixture(params=[{}, LOSSY], ids=["shm", "lossy-udp"])
def fabric(request):
    return request.param


@pytest.fixture
def job():
    """Runs a function of a test module on each rank of a job, and returns what they printed."""

    def run(ranks, function, settings=None, status=0):
        folder, module = os.path.dirname(__file__), function.__module__
        program = f"import sys; sys.path.append({folder!r}); import {module}; {module}.{function.__name__}()"
        launcher = [sys.executable, "-m", "spinwire", "run", "--keep-going", "-n", str(ranks), "--"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **(settings or {})}
        ended = subprocess.run(
            [*launcher, sys.executable, "-c", program],
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended.stdout

    return run
