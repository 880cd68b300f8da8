"""The list of rows, and the page of one row. A row's address has its list's filters, so it knows its neighbours."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tracemill.dataset.token_texts import read_token_texts
from tracemill.storage import Storage
from tracemill.web.addresses import Address, NotHere
from tracemill.web.rows.filters import BadFilter, Filter
from tracemill.web.rows.search import FoundRow, Results, find_row, search
from tracemill.web.rows.sets import ModelParts, RowSet
from tracemill.web.rows.shown import ShownRow, show_row
from tracemill.web.templating import render

_PAGE_ROWS = 50
_MOST_TOKENS_SHOWN = 200_000
_LISTED_FACTS = ("id", "conversation_id", "turn", "sample", "split", "output_tokens", "score")


@dataclass(frozen=True)
class _Opened:
    """A row with all that its page shows of it."""

    listed: dict[str, Any]
    shown: ShownRow
    facts: dict[str, Any]
    has_mask: bool


@dataclass(frozen=True)
class _Neighbours:
    """Where a row is in its list."""

    position: int  # from 0
    previous: FoundRow | None
    next: FoundRow | None

    @property
    def page_number(self) -> int:
        return self.position // _PAGE_ROWS + 1


def list_page(address: Address) -> str:
    wanted = _filter(address)
    number = address.query.get("page", "1")
    if not re.fullmatch("[1-9][0-9]{0,8}", number):
        first_page = {"The first page": address.without("page")}
        raise NotHere(f"There is no page {number!r}. They are numbered from 1.", first_page)
    row_set = address.row_set()
    results = _search(address.storage, row_set, wanted)
    rows_before = (int(number) - 1) * _PAGE_ROWS
    return render(
        "rows",
        live=not results.complete,
        detours=address.detours,
        row_set=row_set,
        filters=msgspec.to_builtins(wanted),
        order=results.order,
        blind_spots=row_set.blind_spots(wanted),
        results=results,
        rows=results.rows(rows_before, rows_before + _PAGE_ROWS),
        rows_before=rows_before,
        page_number=int(number),
        page_size=_PAGE_ROWS,
    )


def row_page(address: Address) -> str:
    wanted = _filter(address)
    row_set = address.row_set()
    common = {"detours": address.detours, "row_set": row_set, "filters": msgspec.to_builtins(wanted)}
    row_id = address.query.get("row", "")
    finding = find_row(row_set.files if row_id else [], row_id, likely_in=address.query.get("part", ""))
    found = next(iter(finding.rows(0, 1)), None)
    if found is None and not finding.complete:
        return render("row", live=True, sides=[], neighbours=None, **common)
    if found is None:
        its_list = {"Back to the list": address.without("row", "part") | row_set.address | {"view": "rows"}}
        if address.detours:
            raise NotHere("The row is not among those, so it has been taken down.", its_list, status=410)
        raise NotHere(f"There is no row {row_id!r} here.", its_list)

    results = _search(address.storage, row_set, wanted)
    return render(
        "row",
        live=not results.complete,
        sides=_sides(address.storage, row_set, found),
        results=results,
        neighbours=_neighbours(results, found),
        conversation=_conversation(row_set, found),
        **common,
    )


def _filter(address: Address) -> Filter:
    try:
        return Filter.from_query(address.query)
    except BadFilter as error:
        raise NotHere(str(error), {"The same without this filter": address.without(error.name)}, status=400) from None


def _search(storage: Storage, row_set: RowSet, wanted: Filter) -> Results:
    """Shards are shuffled, so sorting has to read them all. Many rows of a large set are sorted only on request."""
    if wanted.order is None and not row_set.is_small:
        as_stored = search(row_set.files, wanted)
        if not as_stored.complete or as_stored.count > _PAGE_ROWS:
            return as_stored
    ordered = msgspec.structs.replace(wanted, order=wanted.order or "source")
    return search(row_set.files, ordered, name=f"{storage.uri} {row_set.address}")


def _neighbours(results: Results, found: FoundRow) -> _Neighbours | None:
    position = results.position(found)
    if position is None:
        return None
    before = results.rows(position - 1, position) if position else []
    after = results.rows(position + 1, position + 2)
    return _Neighbours(position, previous=next(iter(before), None), next=next(iter(after), None))


def _conversation(row_set: RowSet, found: FoundRow) -> list[FoundRow] | None:
    """All turns and samples of the row's prompt. None if they are many, or finding them would hold the page up."""
    conversation = found.columns["conversation_id"]
    if not conversation or not row_set.is_small or row_set.comparison:
        return None
    results = search(row_set.files, Filter(conversation=conversation))
    if not results.complete or results.count > _PAGE_ROWS:
        return None
    rows = results.rows(0, _PAGE_ROWS) if results.count > 1 else [found]
    return sorted(rows, key=lambda row: (row.columns["source"], row.columns["sample"] or 0, row.columns["turn"]))


def _sides(storage: Storage, row_set: RowSet, found: FoundRow) -> list[_Opened]:
    """The row itself. A changed row has its old side before it."""
    comparison = row_set.comparison
    change = found.columns["change"]
    if comparison is None or change == "added":
        return [_opened(storage, found, row_set.model_parts)]
    old_model = comparison.old.version.manifest.model["parts"]
    if change == "removed":
        return [_opened(storage, found, old_model)]
    return [_opened(storage, comparison.old_side(found), old_model), _opened(storage, found, row_set.model_parts)]


def _opened(storage: Storage, found: FoundRow, model: ModelParts) -> _Opened:
    listed = found.columns
    texts = read_token_texts(storage, model)
    (content,) = found.file.contents([found.number], with_ids=texts is not None)
    shown = show_row(
        content,
        texts.pieces if texts else None,
        source=listed["source"],
        source_id=listed["source_id"] or "",
        title=listed["title"],
        reasons=[*listed["reasons"], *(listed["kept"] or ())],
        most_tokens=_MOST_TOKENS_SHOWN,
    )
    facts = {name: listed[name] for name in _LISTED_FACTS} | content.facts
    if facts.get("origin") == "generated":
        del facts["origin"]
    return _Opened(listed, shown, facts, has_mask=texts is not None)
