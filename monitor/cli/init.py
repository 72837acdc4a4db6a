"""`recall-monitor init`."""

import click


@click.command("init")
@click.argument("url")
@click.option("--table", "tables", multiple=True, metavar="NAME", help="Look only at this table. May be repeated.")
def run_command(url: str, tables: tuple[str, ...]) -> None:
    """Look at the database at URL and print a config for it."""
    from monitor.onboarding.config_inference import generate_config

    click.echo(generate_config(url, tables))
