"""Prints pip constraints that pin each requirement of the package and its user-facing extras to its lower bound."""

import re
import sys
import tomllib
from pathlib import Path

DEVELOPMENT_EXTRAS = {"test", "ci"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name not in DEVELOPMENT_EXTRAS]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        match = re.match(r"(?P<name>[\w.-]+)[^;]*?[>=~]=\s*(?P<version>[\w.]+)", requirement)
        if not match:
            sys.exit(f"pyproject.toml: {requirement!r} has no lower bound; add >=VERSION")
        print(f"{match['name']}=={match['version']}")
