from pathlib import Path

from tests.support.prometheus import run_promtool

RULES_DIRECTORY = Path(__file__).parents[2] / "deploy/prometheus"


def test_the_rules_pass_their_unit_tests():
    run_promtool("check", "rules", "--lint-fatal", RULES_DIRECTORY / "rules.yml")
    run_promtool("test", "rules", RULES_DIRECTORY / "rules_test.yml")
