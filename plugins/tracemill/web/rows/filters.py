"""Which rows someone wants to see. The terminal and the browser both search by these rules."""

import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self, get_args

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.errors import UsageError

Kind = Literal["passed", "quarantined", "low_score", "rejected", "duplicate"]
Split = Literal["train", "validation"]
Change = Literal["added", "removed", "changed"]
Order = Literal["source", "stored", "most_tokens", "least_tokens", "most_score", "least_score"]
Flags = NDArray[np.bool_]  # one for each row

_Bound = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # so neither NaN nor infinite
_LONGEST_SEARCH = 1000
_DIGESTS = ("id", "conversation_id")
_DIGEST_OR_ITS_START = re.compile("[0-9a-f]{8,32}")
# A longer stretch without a space counts as several words, since Arrow limits the size of a pattern.
_WORD = re.compile(r"\S{1,200}")
_UNBROKEN = re.compile("[A-Za-z0-9]+|.")
_ANY_SPACING = r"[\s\v\x{85}\pZ]*"  # Arrow's \s alone is only ASCII
# Mail programs and word processors turn each of these into the others.
_LOOKALIKES = ("'\u2018\u2019", '"\u201c\u201d\u201e', "-\u2010\u2011\u2013\u2014")

# What an address may give for each field, in words for people.
_EXPECTED = {
    **dict.fromkeys(("source", "reason", "conversation"), "a name"),
    **dict.fromkeys(("least_tokens", "most_tokens", "least_score", "most_score"), "a number, such as 1500 or 0.5"),
    **{
        name: f"one of {', '.join(get_args(choices))}"
        for name, choices in {"kind": Kind, "split": Split, "change": Change, "order": Order}.items()
    },
    "text": f"at most {_LONGEST_SEARCH:,} characters",
    "replies": "true or false",
}


class BadFilter(UsageError):
    def __init__(self, name: str, value: str) -> None:
        shown = value if len(value) <= 40 else f"{value[:40]}..."
        super().__init__(f'The filter {name} takes {_EXPECTED[name]}, and this address gives it "{shown}".')
        self.name = name


class Filter(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row matches if it meets every condition that is set."""

    kind: Kind | None = None
    split: Split | None = None
    source: str | None = None
    reason: str | None = None  # a check that the row fails, whether or not it is kept
    # One of the row's ids. Or words that must all be in the row, in any order, case and spacing.
    text: Annotated[str, msgspec.Meta(max_length=_LONGEST_SEARCH)] | None = None
    replies: bool = False  # look for the words in the assistant's thoughts and answers too, which is slower
    least_tokens: _Bound | None = None
    most_tokens: _Bound | None = None
    least_score: _Bound | None = None
    most_score: _Bound | None = None
    ids: tuple[str, ...] = ()  # one of these is the row's id, conversation_id or source_id
    row: str | None = None  # the row's own id
    conversation: str | None = None
    change: Change | None = None  # among the rows that differ between two versions
    order: Order | None = None
    text_is_id: bool = False  # see `passes`

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        given = {name: query[name].strip() for name in _EXPECTED if query.get(name, "").strip()}
        for name, value in given.items():
            try:
                msgspec.convert({name: value}, cls, strict=False)
            except msgspec.ValidationError:
                raise BadFilter(name, value) from None
        return msgspec.convert(given, cls, strict=False)

    @property
    def passes(self) -> list[Self]:
        """What to look for, one after the other: the rows whose id the text is, and then the others with its words."""
        plain = msgspec.structs.replace(self, order=None)
        if not self.text:
            return [plain]
        return [msgspec.structs.replace(plain, text_is_id=True, replies=False), plain]

    @property
    def columns(self) -> list[str]:
        """The columns that `matches` reads."""
        names = {*self._exact_values, *self._lower_bounds, *self._upper_bounds}
        if self.reason:
            names.update(["reasons", "kept"])
        if self.ids:
            names.update(["source_id", *_DIGESTS])
        if self.text:
            names.update(["source_id", *self._digest_columns])
        if self.text and not self.text_is_id:
            names.update(self._text_columns)
        return sorted(names)

    def matches(self, table: pa.Table) -> Flags:
        """For one of the `passes`."""
        found = np.ones(len(table), bool)
        for name, value in self._exact_values.items():
            found &= _flags(pc.equal(table[name], value))
        for name, least in self._lower_bounds.items():
            found &= _flags(pc.greater_equal(table[name].cast(pa.float64()), least))
        for name, most in self._upper_bounds.items():
            found &= _flags(pc.less_equal(table[name].cast(pa.float64()), most))
        if self.reason:
            found &= _lists(table["reasons"], self.reason) | _lists(table["kept"], self.reason)
        if self.ids:
            found &= _has_id(table, self.ids)
        if self.text and self.text_is_id:
            found &= self._is_named(table)
        elif self.text:
            found &= _has_words(table.select(self._text_columns), self.text) & ~self._is_named(table)
        return found

    def _is_named(self, table: pa.Table) -> Flags:
        found = _flags(pc.equal(table["source_id"], self._name))
        for name in self._digest_columns:
            found = found | _flags(pc.starts_with(table[name], self._name))
        return found

    @property
    def _name(self) -> str:
        return (self.text or "").strip()

    @property
    def _digest_columns(self) -> Sequence[str]:
        return _DIGESTS if _DIGEST_OR_ITS_START.fullmatch(self._name) else ()

    @property
    def _exact_values(self) -> dict[str, str]:
        by_column = {
            "kind": self.kind,
            "split": self.split,
            "source": self.source,
            "id": self.row,
            "conversation_id": self.conversation,
            "change": self.change,
        }
        return {name: value for name, value in by_column.items() if value}

    @property
    def _lower_bounds(self) -> dict[str, float]:
        by_column = {"output_tokens": self.least_tokens, "score": self.least_score}
        return {name: bound for name, bound in by_column.items() if bound is not None}

    @property
    def _upper_bounds(self) -> dict[str, float]:
        by_column = {"output_tokens": self.most_tokens, "score": self.most_score}
        return {name: bound for name, bound in by_column.items() if bound is not None}

    @property
    def _text_columns(self) -> list[str]:
        return ["prompt", "reply"] if self.replies else ["prompt"]


def _lists(column: pa.ChunkedArray, name: str) -> Flags:
    rows = pc.list_parent_indices(column).filter(pc.equal(pc.list_flatten(column), name))
    return np.isin(np.arange(len(column)), rows.to_numpy())


def _has_id(table: pa.Table, ids: Sequence[str]) -> Flags:
    found = np.zeros(len(table), bool)
    for name in ("source_id", *_DIGESTS):
        found |= _flags(pc.is_in(table[name], pa.array(ids)))
    return found


def _has_words(texts: pa.Table, words: str) -> Flags:
    """Whether each of the words is in one of the row's texts."""
    found = np.ones(len(texts), bool)
    # A long word tends to rule out most rows, and later words are only looked for in the rows that are left.
    for word in sorted(set(_WORD.findall(words)), key=len, reverse=True):
        has_word = np.zeros(len(texts), bool)
        for column in texts.columns:
            has_word |= _flags(pc.match_substring_regex(column, _pattern(word), ignore_case=True))
        found[found] = has_word
        if not has_word.any():
            break
        if not has_word.all():
            texts = texts.filter(has_word)
    return found


def _pattern(word: str) -> str:
    """Allows spacing that the word lacks: `a+b` finds `a + b`, and Chinese text is found across a line break."""
    as_typed = _ANY_SPACING.join(map(_any_form, _UNBROKEN.findall(word)))
    composed = _ANY_SPACING.join(map(_any_form, _UNBROKEN.findall(unicodedata.normalize("NFC", word))))
    return as_typed if as_typed == composed else f"{as_typed}|{composed}"


def _any_form(piece: str) -> str:
    """An accent may be stored with its letter, or after it."""
    forms = {piece, unicodedata.normalize("NFD", piece)}
    for alike in _LOOKALIKES:
        if piece in alike:
            forms.update(alike)
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"


def _flags(column: pa.ChunkedArray) -> Flags:
    return np.asarray(column.fill_null(False), bool)
