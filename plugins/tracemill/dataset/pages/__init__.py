"""A run's page: the Traces tab while it runs, and `report.html` in its version. It loads nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from tracemill.dataset.pages.view import build_view
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import duration
from tracemill.dataset.runs.settings import Settings

_HERE = Path(__file__).parent


@cache
def _jinja() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_HERE)
    jinja = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    jinja.filters |= {"number": "{:,.0f}".format, "percent": "{:.1%}".format, "duration": duration}
    script = (_HERE / "page.js").read_text()
    jinja.globals |= {
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return jinja


def render_report(
    run: RunFolder, settings: Settings, failures: Sequence[str] = (), live: bool = False, version: str | None = None
) -> str:
    """`version` names the one being written, which storage doesn't show yet."""
    return (
        _jinja()
        .get_template("page.html.jinja")
        .render(v=build_view(run, settings, version), failures=failures, live=live)
    )


def render_notice(failures: Sequence[str], notice: str) -> str:
    return _jinja().get_template("page.html.jinja").render(v=None, failures=failures, notice=notice, live=True)
