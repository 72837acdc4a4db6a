"""`recall-monitor schema`."""

import json

import click


@click.command("schema")
def run_command() -> None:
    """Print the config's JSON Schema, for editors."""
    from monitor.config.schema import build_json_schema

    click.echo(json.dumps(build_json_schema(), indent=2))
