"""Helpers for tests that start servers: find an executable, find a free port, and poll with a timeout."""

import os
import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"  # where .ci/install puts programs from conda-forge


def find_program(name, *directories):
    """Return the path of the executable `name`. If it is missing, skip the test, or fail it in CI."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, directories)]))
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def find_free_port():
    """Return a free port below the ephemeral range, so that no outgoing connection can take it before it is bound."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + secrets.randbelow(12000)))
            return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy result. Its exceptions are ignored until the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            result = condition()
            assert result, f"the condition is still false after {timeout_seconds} s"
            return result
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
