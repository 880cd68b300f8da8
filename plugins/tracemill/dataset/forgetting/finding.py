"""From what a person asks to have forgotten to its source rows, and from those to all their conversations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.forgetting.sightings import distinct, having, names
from tracemill.dataset.migrations.takedowns import UNMARKED_ROW
from tracemill.dataset.tombstones import Forgotten
from tracemill.digest import digest
from tracemill.errors import UsageError, suggestion
from tracemill.storage.tables import without

_UNMARKED_REJECTED = (
    "The text of the rejected row {id!r} is not stored, so its copies were not looked for, and later runs can't tell "
    "it from other rows. Delete it from its source."
)


def add_rows(forgotten: Forgotten, sightings: pa.Table, source: str | None, ids: Sequence[str]) -> Iterator[str]:
    """Add the named rows to `forgotten`, and yield remarks for the user.

    An id may be a published row's, a record's, a conversation's, or the source's own id for its row.
    """
    in_source = having(sightings, source=[source]) if source else sightings
    named = having(in_source, id=ids, conversation=ids, source_id=ids)
    nearby = having(sightings, conversation=distinct(named, "conversation"))
    for id_ in ids:
        found = having(named, id=[id_], conversation=[id_], source_id=[id_])
        if digest(source, id_) in forgotten.requests:
            # Numbers shift when a row leaves its file, so repeating a command must not take the next row.
            if others := names(without(found, "conversation", forgotten.conversations)):
                yield f"The id {id_!r} was forgotten before. What has it now stays, unless you name it: {others}."
            continue
        if not len(found):
            raise UsageError(f"No stored row has the id {id_!r}. `tracemill show URI --text WORDS` finds ids.")
        own = _own_sightings(found, nearby, id_)
        if not _are_one_row(own):
            raise UsageError(f"{id_!r} names several prompts. Give one of these as --id: {names(own)}.")
        forgotten.requests.add(digest(source, id_))
        add_sighted(forgotten, own)
        if not distinct(own, "row"):
            yield (_UNMARKED_REJECTED if distinct(own, "listing") else UNMARKED_ROW).format(id=id_)


def add_source(forgotten: Forgotten, sightings: pa.Table, listed: Iterable[str], name: str) -> None:
    known = {*listed, *forgotten.sources, *distinct(sightings, "source")}
    if name not in known:
        raise UsageError(f"This data set has never had a source {name!r}. {suggestion(name, sorted(known))}")
    forgotten.sources.add(name)
    own = having(sightings, source=[name])
    add_sighted(forgotten, having(own, conversation=distinct(own.filter(own["selected"]), "conversation")))


def add_other_forms(forgotten: Forgotten, sightings: pa.Table) -> None:
    """Add what the forgotten rows have become under other settings, and their copies."""
    add_sighted(forgotten, having(sightings, row=forgotten.rows))
    forgotten.conversations |= distinct(having(sightings, gist=forgotten.gists), "conversation")


def survivors(sightings: pa.Table, forgotten: Forgotten) -> pa.Table:
    rest = without(sightings, "conversation", forgotten.conversations)
    return without(rest, "source", forgotten.sources)


def lookalikes(gone: pa.Table, rest: pa.Table, forgotten: Forgotten) -> Iterator[str]:
    """Remarks on those of the `rest` that a person may have meant too."""
    with_turns = rest.filter(pc.is_valid(rest["turns"]))
    openings = pc.list_element(gone["turns"].drop_null(), 0)
    opens_alike = pc.is_in(pc.list_element(with_turns["turns"], 0), openings)
    if alike := names(with_turns.filter(opens_alike)):
        yield f"Other rows begin with the same turn, and keep it: {alike}. If that turn has to go, name them too."
    selected = rest.filter(rest["selected"])
    for source in sorted(distinct(gone, "source") - forgotten.sources):
        ids = distinct(having(gone, source=[source]), "source_id")
        in_source = having(selected, source=[source])
        if others := names(having(in_source, source_id=ids)):
            yield (
                f"Source {source} has also had other prompts under the same id, and they stay: {others}. "
                "If one is another wording of this row, name it too."
            )


def _own_sightings(found: pa.Table, nearby: pa.Table, id_: str) -> pa.Table:
    """The sightings of the source row that `id_` means, among those that `found` and its conversations have.

    A conversation belongs to the row that was selected for it. Rows that were left out as duplicates of that row may
    differ from it, as in their later turns, so they count only if `id_` is their own.
    """
    meant = found.filter(pc.or_kleene(found["selected"], pc.equal(found["source_id"], id_)))
    rows = (meant if len(meant) else found).to_pylist()
    places = {(row["source"], row["conversation"], row["source_id"]) for row in rows}
    selected = {(row["source"], row["conversation"]) for row in rows if row["selected"]}
    near = having(nearby, conversation={row["conversation"] for row in rows})
    return near.filter(
        [
            (row["source"], row["conversation"], row["source_id"]) in places
            or (row["selected"] and (row["source"], row["conversation"]) in selected)
            for row in near.to_pylist()
        ]
    )


def _are_one_row(sightings: pa.Table) -> bool:
    """Whether all the conversations of these sightings are joined by marks that they have in common."""
    marks = defaultdict[str, set[int]](set)
    for row in sightings.to_pylist():
        marks[row["conversation"]] |= set(filter(None, (row["row"], row["gist"])))
    joined, *apart = marks.values()
    while touching := [each for each in apart if each & joined]:
        apart = [each for each in apart if not each & joined]
        joined = joined.union(*touching)
    return not apart


def add_sighted(forgotten: Forgotten, sightings: pa.Table) -> None:
    forgotten.conversations |= distinct(sightings, "conversation")
    forgotten.rows |= distinct(sightings, "row")
    forgotten.gists |= distinct(sightings, "gist")
