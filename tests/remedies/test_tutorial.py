import os
import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_tutorial_commands_print_the_documented_output(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment, output = os.environ | {"PATH": path}, ""
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        if kind == "sh":
            result = subprocess.run(["sh", "-ec", block], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            output = " ".join(result.stdout.split())
        else:
            for line in block.splitlines():
                assert " ".join(line.split()) in output
    assert output.startswith("fraud: Nothing beats")
