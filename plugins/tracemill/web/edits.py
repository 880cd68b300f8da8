"""A setting's old and new value, with the words marked in which they differ."""

import re
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from tracemill.dataset.versions.difference import as_text

_PIECE = re.compile(r"[\w.-]{1,40}|.", re.DOTALL)
_CONTEXT_CHARS = 80


class Stretch(NamedTuple):
    text: str
    differs: bool


class Edit(NamedTuple):
    before: list[Stretch]
    after: list[Stretch]


def edit_of(before: Any, after: Any) -> Edit:
    """Of a long stretch that both have, the middle is left out."""
    old, new = (_PIECE.findall(as_text(value)) for value in (before, after))
    edit = Edit([], [])
    for change, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        for side, pieces in ((edit.before, old[old_start:old_end]), (edit.after, new[new_start:new_end])):
            text = "".join(pieces)
            if change == "equal" and len(text) > 3 * _CONTEXT_CHARS:
                text = f"{text[:_CONTEXT_CHARS]} [...] {text[-_CONTEXT_CHARS:]}"
            if text:
                side.append(Stretch(text, differs=change != "equal"))
    return edit
