import fcntl
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import TOOLS, find_program

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="session")
def run_program():
    """Return a function that runs a program and asserts that its exit status is 0."""

    def run_checked(name, *arguments, **options):
        command = [find_program(name, TOOLS / "manifests/bin"), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run_checked


@pytest.fixture(scope="session")
def node_modules(run_program):
    """The packages of package.json, installed once into .tools."""
    directory, expected_manifest = TOOLS / "node", (TEST_DIRECTORY / "package.json").read_text()
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "installed.json").open("a+") as installed_manifest:
        fcntl.flock(installed_manifest, fcntl.LOCK_EX)  # parallel test processes share the directory
        installed_manifest.seek(0)
        if installed_manifest.read() != expected_manifest:
            shutil.copy(TEST_DIRECTORY / "package.json", directory)
            run_program("npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", cwd=directory)
            installed_manifest.truncate(0)
            installed_manifest.write(expected_manifest)
    return directory / "node_modules"


@pytest.fixture
def type_check(run_program, node_modules, tmp_path):
    """Return a function that compiles TypeScript. An object literal with an excess property is an error."""
    (tmp_path / "node_modules").symlink_to(node_modules)

    def compile_source(source):
        (tmp_path / "check.ts").write_text(source)
        options = ["--noEmit", "--strict", "--skipLibCheck", "--target", "es2022", "--module", "preserve"]
        run_program("node", node_modules / "typescript/bin/tsc", *options, "check.ts", cwd=tmp_path)

    return compile_source
