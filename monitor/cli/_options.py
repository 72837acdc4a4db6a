"""The options and the progress display that several commands share."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

_PROGRESS_DELAY_SECONDS = 2  # Policy: a shorter read shows no progress
_PROGRESS_BAR_LENGTH = 100  # Policy: one step per percent

_Command = TypeVar("_Command", bound=Callable[..., Any])

config_option = click.option(
    "-c", "--config", "config_file", required=True, type=click.Path(path_type=Path), help="The YAML config."
)


def create_model_option(*, required: bool = False) -> Callable[[_Command], _Command]:
    help_text = "The model." if required else "Only this model."
    return click.option("--model", "model_name", metavar="NAME", required=required, help=help_text)


def create_format_option(*formats: str) -> Callable[[_Command], _Command]:
    return click.option("--format", "output_format", type=click.Choice(formats), default=formats[0], show_default=True)


def create_time_option(
    flag: str, name: str, help_text: str, *, required: bool = False
) -> Callable[[_Command], _Command]:
    return click.option(flag, name, type=_parse_time, metavar="TIME", required=required, help=help_text)


@contextmanager
def show_read_progress() -> Iterator[Callable[[str], Callable[[float], None]]]:
    """Yield a function from a model name to a progress callback, which takes the fraction that has been read.

    Progress goes to standard error: as a bar on a terminal, and otherwise as lines.
    """
    with ExitStack() as stack:
        bars = {}
        last_shown_at = time.monotonic()

        def update_progress(name: str, fraction: float) -> None:
            nonlocal last_shown_at
            if name not in bars and time.monotonic() - last_shown_at < _PROGRESS_DELAY_SECONDS:
                return
            if not sys.stderr.isatty():
                click.echo(f"Reading {name}: {fraction:.0%}", err=True)
                last_shown_at = time.monotonic()
                return
            if name not in bars:
                stack.close()
                bar = click.progressbar(length=_PROGRESS_BAR_LENGTH, label=f"Reading {name}", file=sys.stderr)
                bars[name] = stack.enter_context(bar)
            bars[name].update(round(fraction * _PROGRESS_BAR_LENGTH) - bars[name].pos)

        yield lambda name: partial(update_progress, name)


def _parse_listen_address(text: str) -> str:
    from monitor.config.daemon import parse_listen_address

    return str(parse_listen_address(text))


def _parse_time(text: str) -> datetime:
    from monitor.config.values import parse_time

    return parse_time(text)


listen_option = click.option(
    "--listen", type=_parse_listen_address, metavar="HOST:PORT", help="The HTTP address, in place of `server.listen`."
)
