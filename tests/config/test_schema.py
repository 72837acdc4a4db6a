"""The JSON Schema and the docs match the config classes."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from monitor.cli import main
from monitor.config import load_config

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads(CliRunner().invoke(main, ["schema"]).output)
EXAMPLE = (ROOT / "config.example.yaml").read_text()
RECIPES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/connecting.md").read_text(), re.DOTALL)


def iterate_keys(schema):
    if "$ref" in schema:
        yield from iterate_keys(SCHEMA["$defs"][schema["$ref"].split("/")[-1]])
    for subschema in [*schema.get("anyOf", []), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(subschema, dict):
            yield from iterate_keys(subschema)
    for key, subschema in schema.get("properties", {}).items():
        yield key
        yield from iterate_keys(subschema)


def test_every_key_is_documented_and_no_other():
    text = (ROOT / "docs/config.md").read_text().split("## Limits")[0]
    table_cells = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE) + re.findall(r"^#+ (`.*`)", text, re.MULTILINE)
    documented = {part for cell in table_cells for name in re.findall("`(.*?)`", cell) for part in name.split(".")}
    assert documented - {"NAME"} == set(iterate_keys(SCHEMA))


def test_the_schema_accepts_the_example_and_rejects_a_misspelt_key():
    jsonschema.validate(yaml.safe_load(EXAMPLE), SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(EXAMPLE.replace("threshold:", "treshold:")), SCHEMA)


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_each_recipe_is_a_valid_config(tmp_path, recipe):
    tree = yaml.load(EXAMPLE, yaml.SafeLoader)
    recipe_settings = json.loads(json.dumps(yaml.safe_load(recipe), default=str))
    if "models" in recipe_settings:
        tree |= recipe_settings
    else:
        required_keys = ("source", "predictions", "outcomes")
        tree["models"] = {"m": {key: tree["models"]["card-fraud"][key] for key in required_keys} | recipe_settings}
    jsonschema.validate(tree, SCHEMA)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(tree))
    assert load_config(tmp_path / "c.yaml", {"DATABASE_URL": "sqlite:///x.db"}).models
