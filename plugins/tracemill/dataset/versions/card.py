"""A version's README: the data set card."""

import re
import shlex
from functools import cache
from pathlib import Path

import jinja2

from tracemill.dataset.versions.manifest import Manifest, shared_key
from tracemill.dataset.versions.privacy import Privacy
from tracemill.trainers.exports import EXPORTS


def render_card(manifest: Manifest, root: str, folder: str) -> str:
    """`root`: the data set's URI."""
    uri = f"{root}/{folder}"
    if Privacy(manifest.recipe).path(root) != root:  # it names a home folder or a login, so use relative paths
        root = "../.."
        uri = "."
    shared = [f"{root}/{shared_key(file)}" for file in manifest.files if file.shared and file.split == "train"]
    return _template().render(m=manifest, exports=EXPORTS, uri=uri, shared=shared, public=False)


def render_public_card(manifest: Manifest) -> str:
    """For a public copy, which may be anywhere."""
    return _template().render(m=manifest, exports=EXPORTS, uri=".", shared=[], public=True)


@cache
def _template() -> jinja2.Template:
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    jinja.filters["code"] = lambda text: "`" + " ".join(str(text).split()).replace("`", "'").replace("|", "\\|") + "`"
    jinja.filters["plain"] = lambda text: re.sub(r"([\\`*\[\]<>|])", r"\\\1", " ".join(str(text).split()))
    jinja.filters["number"] = "{:,}".format
    jinja.filters["quote"] = shlex.quote
    return jinja.from_string(Path(__file__).with_name("card.md.jinja").read_text())
