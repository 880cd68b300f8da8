"""What a rejected row can be searched by. It stays in `work/staged/`, and is neither published nor shown."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from tracemill.dataset import origins
from tracemill.dataset.tombstones import Forgotten
from tracemill.model.messages import Message
from tracemill.recipe import Source
from tracemill.sources.rows import Row, column_name
from tracemill.sources.shapes.script import MOST_PROMPT_CHARS

_MAY_BE_SECRET = re.compile("header|auth(?!or$)|cookie|password|secret|key$|token$")


def traces_of(row: Row, source_id: str, source: Source, forgotten: Forgotten) -> dict[str, Any] | None:
    """The columns `source_id`, `row`, `texts` and `text`, or None for a row that has been taken down.

    A forgotten text may be a label that many rows have. So another row with that text is listed, but leaves no text.
    """
    ignored = set(map(column_name, source.ignore_columns))
    texts = list(_texts(row.values, "", ignored, with_system=True))
    if sum(map(len, texts)) > MOST_PROMPT_CHARS:  # a file of such rows must be refused quickly
        return {"source_id": _storable(source_id), "row": None, "texts": [], "text": ""}
    texts = list(map(_storable, texts))
    mark = origins.row_mark(row.values) if row.values else None
    # Any cell but a system prompt may be the question. As turns of a longer conversation, no short one counts.
    asked = map(_storable, _texts(row.values, "", ignored, with_system=False))
    marks = origins.text_marks([Message("user", text) for text in ("", "", *asked)], ())
    if mark in forgotten.rows:
        return None
    if forgotten.texts and any(_is_forgotten(text, forgotten) for text in texts):
        texts = []
    return {"source_id": _storable(source_id), "row": mark, "texts": marks, "text": "\n".join(texts)}


def _texts(value: Any, path: str, ignored: Collection[str], *, with_system: bool) -> Iterator[str]:
    if isinstance(value, dict):
        if not with_system and value.get("role", value.get("from")) in ("system", "developer"):
            return
        for key, item in value.items():
            name = column_name(str(key))
            if not with_system and name.startswith("system"):
                continue
            if path + name not in ignored and not _MAY_BE_SECRET.search(name):
                yield from _texts(item, f"{path}{name}.", ignored, with_system=with_system)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, path, ignored, with_system=with_system)
    elif isinstance(value, str) and not value.startswith("data:"):  # which is a picture or a sound
        yield value


def _is_forgotten(text: str, forgotten: Forgotten) -> bool:
    return not forgotten.texts.isdisjoint(origins.text_marks([Message("user", text)], ()))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
