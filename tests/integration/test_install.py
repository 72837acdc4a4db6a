"""The README's commands, outside the checkout."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from monitor.demo.stream import Stream
from tests.support.daemon import DaemonProcess
from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, origin):
    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_command(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=ROOT)
        (package,) = tmp_path.glob("*.whl")
    run_command("venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", package, cwd=tmp_path)
    assert "RecallCollapse" in run_command("venv/bin/recall-monitor", "demo", "--once", cwd=tmp_path)

    # The daemon needs the migrations, templates and runbook that the package ships.
    demo = DaemonProcess(tmp_path, "demo")
    demo.process = subprocess.Popen(["venv/bin/recall-monitor", "demo", "--listen", demo.address], cwd=tmp_path)
    try:
        wait_until(lambda: "RecallCollapse" in demo.get_firing_names("card-fraud"))
        assert all("RecallCollapse" in demo.client.get(path).text for path in ("/", "/runbook"))
    finally:
        assert demo.stop() == 0


def test_the_readme_connects_a_database(tmp_path, sqlite):
    sqlite.load_stream(Stream(days=20, rows_per_day=200, prior=0.05).generate_rows())
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    for target in re.findall(r"^make (\S+)", blocks, re.MULTILINE):
        run_command("make", "--dry-run", target, cwd=ROOT)
    commands = re.findall(r"^recall-monitor ([^#\n]*)", blocks, re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["init", "validate", "backtest", "run"]
    for command in commands[:-1]:
        run_command(
            "sh", "-c", f"{sys.executable} -m monitor {re.sub(r'[a-z]+://[^ ]+', sqlite.url, command)}", cwd=tmp_path
        )
    arguments = [tmp_path / argument if argument.endswith(".yaml") else argument for argument in commands[-1].split()]
    with DaemonProcess(tmp_path, *arguments) as daemon:
        wait_until(lambda: daemon.get_gauge("figures_fresh"))
