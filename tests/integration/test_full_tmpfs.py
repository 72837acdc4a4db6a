import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import find_program


def test_state_store_on_a_full_tmpfs(tmp_path):
    unshare = [find_program("unshare"), "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this user cannot create a mount namespace")
    cases = Path(__file__).with_name("tmpfs_cases.py")
    command = [*unshare, sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'cases'}", cases]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
