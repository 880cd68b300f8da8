"""A version's README: the data set card."""

import shlex
from pathlib import Path

import jinja2

from tracemill.dataset.versions.exports import EXPORTS
from tracemill.dataset.versions.manifest import Manifest
from tracemill.recipe import Recipe


def render_card(manifest: Manifest, recipe: Recipe, folder: str) -> str:
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    jinja.filters["code"] = lambda text: "`" + " ".join(str(text).split()).replace("`", "'").replace("|", "\\|") + "`"
    jinja.filters["number"] = "{:,}".format
    jinja.filters["quote"] = shlex.quote
    template = jinja.from_string(Path(__file__).with_name("card.md.jinja").read_text())
    return template.render(m=manifest, recipe=recipe, exports=EXPORTS, uri=f"{recipe.uri}/{folder}")
