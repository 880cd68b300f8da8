"""A version's README: the data set card."""

import shlex
from pathlib import Path

import jinja2

from tracemill.dataset.runs.results import Run
from tracemill.dataset.versions.exports import EXPORTS
from tracemill.dataset.versions.manifest import Manifest


def render_card(manifest: Manifest, run: Run) -> str:
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    jinja.filters["code"] = lambda text: "`" + " ".join(str(text).split()).replace("`", "'").replace("|", "\\|") + "`"
    jinja.filters["number"] = "{:,}".format
    jinja.filters["quote"] = shlex.quote
    template = jinja.from_string(Path(__file__).with_name("card.md.jinja").read_text())
    return template.render(
        m=manifest, recipe=run.recipe, exports=EXPORTS, uri=f"{run.recipe.uri}/{run.version_folder(manifest.version)}"
    )
