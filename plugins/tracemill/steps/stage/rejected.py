"""What a rejected row can be searched by. It stays in `work/staged/`, and is neither published nor shown."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from tracemill.dataset import origins
from tracemill.dataset.tombstones import Forgotten
from tracemill.model.messages import Message
from tracemill.recipe import Source
from tracemill.sources.rows import Row, column_name

_MAY_BE_SECRET = re.compile("header|auth(?!or$)|cookie|password|secret|key$|token$")


def traces_of(row: Row, source_id: str, source: Source, forgotten: Forgotten) -> dict[str, Any]:
    """The columns `source_id`, `row` and `text`. A row that has been taken down leaves no text."""
    ignored = set(map(column_name, source.ignore_columns))
    texts = [_storable(text) for text in _texts(row.values, "", ignored)]
    mark = origins.row_mark(row.values)
    if mark in forgotten.rows or (forgotten.texts and any(_is_forgotten(text, forgotten) for text in texts)):
        texts = []
    return {"source_id": _storable(source_id), "row": mark if texts else None, "text": "\n".join(texts)}


def _texts(value: Any, path: str, ignored: Collection[str]) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            name = column_name(str(key))
            if path + name not in ignored and not _MAY_BE_SECRET.search(name):
                yield from _texts(item, f"{path}{name}.", ignored)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, path, ignored)
    elif isinstance(value, str) and not value.startswith("data:"):  # which is a picture or a sound
        yield value


def _is_forgotten(text: str, forgotten: Forgotten) -> bool:
    return not forgotten.texts.isdisjoint(origins.text_marks([Message("user", text)], ()))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
