"""The status, backtest and runbook pages: self-contained HTML with inline SVG."""

import base64
import hashlib
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from monitor import formatting
from monitor.results import Snapshot
from monitor.views import summary
from monitor.views.html import charts

# The only script, used on live pages. A <meta> refresh would drop the URL fragment, which selects the window.
_RELOAD_SCRIPT = "setInterval(function () { location.reload() }, 60000)"
_RELOAD_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_RELOAD_SCRIPT.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    f"script-src 'unsafe-hashes' 'sha256-{_RELOAD_SCRIPT_HASH}'"
)
_WHEEL_RUNBOOK_PATH = Path(__file__).with_name("runbook.md")
_CHECKOUT_RUNBOOK_PATH = Path(__file__).parents[3] / "docs" / "runbook.md"


def render_status_page(snapshots: Sequence[Snapshot], now: datetime, *, live: bool, only: str | None = None) -> str:
    """Render the model named `only`, or else an overview of all models.

    With `live`, the page reloads itself and the overview links to each model. Otherwise it is a standalone file, in
    which every selected model follows the overview in full.
    """
    selected = [snapshot for snapshot in snapshots if only in (None, snapshot.name)]
    has_overview = len(selected) != 1
    return template_environment.get_template("status.html").render(
        overview_snapshots=summary.sort_by_urgency(snapshots) if has_overview else [],
        detailed_snapshots=[] if live and has_overview else summary.sort_by_urgency(selected),
        other_snapshots=[snapshot for snapshot in snapshots if snapshot not in selected],
        unknown_model_name=None if selected else only,
        now=now,
        live=live,
        onload=_RELOAD_SCRIPT if live else None,
    )


def render_backtest_page(snapshots: Sequence[Snapshot], now: datetime) -> str:
    template = template_environment.get_template("backtest.html")
    return template.render(snapshots=snapshots, now=now, live=False, onload=None)


@cache
def render_runbook_page() -> str:
    """Render docs/runbook.md, so that the runbook link in an alert needs no other server."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    path = _WHEEL_RUNBOOK_PATH if _WHEEL_RUNBOOK_PATH.exists() else _CHECKOUT_RUNBOOK_PATH
    tokens = markdown.parse(path.read_text(encoding="utf-8"))
    for token, next_token in pairwise(tokens):
        if token.type == "heading_open":
            token.attrSet("id", next_token.content.replace("`", "").lower().replace(" ", "-"))
        for link in next_token.children or ():
            target = str(link.attrGet("href") or "#")
            if not target.startswith(("#", "https://")):
                # The other files of the manual are not served, so the style sheet prints the file name instead.
                link.attrs = {"data-file": f"docs/{target.partition('#')[0]}"}
    body = Markup(markdown.renderer.render(tokens, markdown.options, {}))
    return template_environment.get_template("runbook.html").render(body=body, live=True, onload=None)


def _render_inline_code(text: str) -> Markup:
    """Escape `text`, and wrap each span in backticks in a <code> element."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


template_environment = Environment(
    loader=PackageLoader(__name__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
template_environment.filters["render_inline_code"] = _render_inline_code
template_environment.globals.update(formatting=formatting, summary=summary, charts=charts)
