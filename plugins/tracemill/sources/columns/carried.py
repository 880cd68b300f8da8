"""The columns that travel with a prompt without being part of it: its metadata and its reference."""

import math
from typing import Any, NamedTuple

import msgspec

from tracemill.dataset.records import LIST_END
from tracemill.recipe import Source
from tracemill.sources.cells import at_path, is_empty
from tracemill.sources.rows import MAX_ROW_CHARS, TOO_LARGE, BadRow, column_name

_JSON = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


class Carried(NamedTuple):
    metadata: str | None  # JSON
    reference: str | None

    @property
    def size(self) -> int:
        return len(self.metadata or "") + len(self.reference or "")


def carried(source: Source, values: dict[str, Any]) -> Carried:
    kept = {name: _cell(values, name) for name in source.keep_columns}
    reference = _cell(values, source.reference_column) if source.reference_column else None
    try:
        found = Carried(metadata=_JSON.encode(kept).decode() if kept else None, reference=_as_text(reference))
    except (UnicodeError, TypeError, OverflowError):
        raise BadRow("a column that is to be kept holds half of a character, or a value that JSON can't") from None
    if found.size > MAX_ROW_CHARS:
        raise BadRow(TOO_LARGE)
    return found


def _cell(values: dict[str, Any], name: str) -> Any:
    """An empty cell, a NaN and a missing field are one thing, saved in three ways."""
    value = at_path(values, column_name(name))
    return None if is_empty(value) and not isinstance(value, list | dict) else value


def _as_text(reference: Any) -> str | None:
    if is_empty(reference):
        return None
    if isinstance(reference, str):
        return reference.encode().decode().strip()  # encoding raises on half a character
    if isinstance(reference, list):
        return _JSON.encode(reference).decode() + LIST_END
    if reference in (math.inf, -math.inf):  # which JSON would write as null
        return str(reference)
    # pandas makes floats of whole numbers, in a column that has a gap.
    whole = isinstance(reference, float) and reference.is_integer() and abs(reference) < 2**53
    return _JSON.encode(int(reference) if whole else reference).decode().strip('"')
