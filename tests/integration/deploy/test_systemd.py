import sys

from tests.support.daemon import ROOT

UNIT = ROOT / "deploy/systemd/recall-monitor.service"


def test_the_unit_is_valid_and_hardened(run_program, tmp_path):
    unit = tmp_path / UNIT.name  # `verify` requires that the executable exists
    unit.write_text(UNIT.read_text().replace("/opt/recall-monitor", sys.prefix))
    assert UNIT.name not in run_program("systemd-analyze", "verify", "--recursive-errors=no", unit).stderr
    run_program("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)  # exposure of 2.0 out of 10
