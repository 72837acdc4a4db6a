"""`recall-monitor remedies`."""

from functools import partial
from pathlib import Path

import click

from monitor.cli import _options
from monitor.errors import ConfigError


@click.command("remedies")
@_options.config_option
@_options.create_model_option(required=True)
@_options.create_format_option("text", "json")
@click.option(
    "--learner",
    type=click.Choice(["logistic", "boosting"]),
    default="logistic",
    show_default=True,
    help="Fit logistic regression or gradient boosting.",
)
def run_command(config_file: Path, model_name: str, output_format: str, learner: str) -> None:
    """Compare retraining with moving the threshold."""
    try:
        from monitor.remedies.compare import compare_model_remedies
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"`remedies` needs scikit-learn and imbalanced-learn ({error}). "
            'In recall-monitor\'s directory, run pip install ".[remedies]".'
        ) from None
    from monitor.config import load_config
    from monitor.remedies.views import render_comparison_json, render_comparison_text

    comparison = compare_model_remedies(load_config(config_file), model_name, learner, partial(click.echo, err=True))
    click.echo((render_comparison_json if output_format == "json" else render_comparison_text)(model_name, comparison))
