"""Templates to HTML. A page is one file that loads nothing else, and all text in it is escaped."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import jinja2

from tracemill.dataset.records import REPLAY_MISMATCH
from tracemill.dataset.runs.figures import change, duration, roughly
from tracemill.quality.checks import CHECKS
from tracemill.web.rows.files import LOW_SCORE_REASON
from tracemill.web.rows.samples import NO_SCORE_REASON
from tracemill.wording import counted

# For whoever serves the pages. A page's own security policy, in a <meta> tag, can't say who may frame it.
HEADERS = {"Cache-Control": "no-store", "Content-Security-Policy": "frame-ancestors 'self'"}

_TEMPLATES = Path(__file__).with_name("templates")
_OTHER_MEANINGS = {
    LOW_SCORE_REASON: "The reply is sound, and the recipe's keep_replies leaves it out for its score.",
    NO_SCORE_REASON: "The grader gave the reply no score, so the accuracy leaves it out.",
    REPLAY_MISMATCH: "The replay proof found that these ids may not be what the model saw and produced.",
}


def render(template: str, *, live: bool = False, **values: object) -> str:
    """With `live`, the page keeps itself up to date."""
    return _environment().get_template(f"{template}.html.jinja").render(live=live, **values)


def _link(base: Mapping[str, object] | None = None, /, **changes: object) -> str:
    """Pages differ only in their query, so they work under any route."""
    query = {"view": None, **(base or {}), **changes}
    return "?" + urlencode({name: value for name, value in query.items() if value is not None})


def _meaning(reason: str) -> str:
    if reason in CHECKS:
        return CHECKS[reason].meaning
    return _OTHER_MEANINGS.get(reason, "The reply fails this check of the recipe's own.")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "number": "{:,.0f}".format,
        "percent": "{:.1%}".format,
        "duration": duration,
        "change": change,
        "roughly": roughly,
        "estimate": format,
        "counted": counted,
        "meaning": _meaning,
    }
    script = (_TEMPLATES / "page.js").read_text()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_hash": script_hash, "link": _link}
    return environment
