"""A setting's old and new value, with the words marked in which they differ."""

import re
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from tracemill.dataset.versions.difference import as_text

_PIECE = re.compile(r" ?\w[\w.-]{0,39}|.", re.DOTALL)  # a word or a number with the space before it, or any character
_CONTEXT_PIECES = 12
_MOST_PIECES_COMPARED_EXACTLY = 3000  # that takes time by their square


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
    matcher = SequenceMatcher(None, old, new, autojunk=len(new) > _MOST_PIECES_COMPARED_EXACTLY)
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        for side, pieces in ((edit.before, old[old_start:old_end]), (edit.after, new[new_start:new_end])):
            if change == "equal" and len(pieces) > 3 * _CONTEXT_PIECES:
                pieces[_CONTEXT_PIECES:-_CONTEXT_PIECES] = [" [...]"]
            if pieces:
                side.append(Stretch("".join(pieces), differs=change != "equal"))
    return edit
