"""CSV and TSV as spreadsheets and people write them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple, TextIO

from tracemill.sources.formats.text import FENCE, STRAY_BYTES, UNDECODABLE, lines
from tracemill.sources.rows import MAX_ROW_CHARS, TOO_LARGE, IsHeader, Row, Unreadable, column_name
from tracemill.wording import counted

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NAME = re.compile(r"[\w.:#%/()\[\]]{0,40}")
HEADER_WITHIN = 30  # lines; a title and notes may stand above it

Record = tuple[int, list[str] | str]  # its first line, and its cells or what is wrong with it

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    names: list[str]

    @property
    def width(self) -> int:
        return len([name for name in self.names if name])


def delimited_rows(text: TextIO, is_header: IsHeader) -> Iterator[Row]:
    numbered = enumerate(lines(text), 1)
    top = list(islice(numbered, HEADER_WITHIN))
    if not any(line and line.strip() for _, line in top):
        return
    header = _find_header([line or "" for _, line in top], is_header)
    records = _records(chain(top[header.line + 1 :], numbered), header.delimiter)
    yield from table_rows(header.names, records, open_ended=False)


def table_rows(header: list[str], records: Iterator[Record], open_ended: bool) -> Iterator[Row]:
    """`open_ended`: cells beyond the header are notes in the margin, and no sign of a stray delimiter."""
    named = [name for name in header if name]
    if twice := next((name for name in named if named.count(name) > 1), None):
        raise Unreadable(f"two columns are called {twice}. Rename one")
    for number, cells in records:
        if isinstance(cells, str):
            yield Row(number, problem=cells)
        elif not any(cells) or FENCE.fullmatch("".join(cells)) or _repeats(header, cells):
            continue
        elif not open_ended and any(cells[len(header) :]):
            yield Row(
                number, problem=f"it has {len(cells)} cells under {counted(len(header), 'column')}; quote its text"
            )
        elif any(not cell.isascii() and UNDECODABLE.search(cell) for cell in cells):
            yield Row(number, problem=STRAY_BYTES)
        else:
            yield Row(number, {name: cell or None for name, cell in zip_longest(header, cells) if name})


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as where files were joined. The first cell nearly always settles that."""
    return _names(cells[:1]) == header[:1] and _names(cells) == header


def _names(cells: list[str]) -> list[str]:
    return [column_name(cell) for cell in cells]


def _find_header(top: list[str], is_header: IsHeader) -> _Header:
    """The first line that has a prompt's column, unless that is a title such as "Questions"."""
    candidates = [_as_header(at, line) for at, line in enumerate(top)]
    headers = [candidate for candidate in candidates if is_header(candidate.names)]
    if not headers:
        raise no_header(max(candidates[:5], key=lambda each: each.width).names)
    first, *later = headers
    if not _could_be_a_title(first, top):
        return first
    # A row may hold a column's name too, as a value among others that are no names.
    rivals = [header for header in later if all(map(_NAME.fullmatch, header.names))]
    return max([first, *rivals], key=lambda each: each.width)


def _as_header(at: int, line: str) -> _Header:
    """A line, cut at the delimiter that gives the most columns."""
    cuts = {d: _names(next(csv.reader([line], delimiter=d, skipinitialspace=True), [])) for d in _DELIMITERS}
    delimiter = max(cuts, key=lambda d: len(cuts[d]))
    names = cuts[delimiter]
    # In a single column, a comma is part of the prompt.
    return _Header(at, delimiter if len(names) > 1 else _NO_DELIMITER, names)


def _could_be_a_title(header: _Header, top: list[str]) -> bool:
    """A title has one cell, or fewer than the row below it."""
    if not any(header.names[1:]):
        return True
    records = _records(enumerate(top[header.line + 1 :]), header.delimiter)
    below = next((cells for _, cells in records if any(cells)), [])
    return isinstance(below, list) and any(below[len(header.names) :])


def no_header(names: list[str]) -> Unreadable:
    return Unreadable(
        f"no prompt column among ({', '.join(name[:30] for name in names if name)}). Set the source's "
        "`prompt_column`, or `format: text` for one prompt a line with no header"
    )


def _records(numbered: Iterator[tuple[int, str | None]], delimiter: str) -> Iterator[Record]:
    again: deque[tuple[int, str | None]] = deque()  # lines to read once more, before any new one
    used: list[tuple[int, str | None]] = []  # the lines of the record that is being read

    def feed() -> Iterator[str]:
        while (item := again.popleft() if again else next(numbered, None)) is not None:
            used.append(item)
            if item[1] is None:
                raise csv.Error(TOO_LARGE)
            yield item[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield used[0][0], [cell.strip() for cell in cells]
                used.clear()
            return
        except csv.Error:
            (number, line), *swallowed = used
            # A quote that never closes swallows the rows after it. They get another chance.
            again.extendleft(reversed(swallowed))
            used.clear()
            yield (number, TOO_LARGE if line is None else 'its quotes don\'t pair up; write a quote in a cell as ""')
