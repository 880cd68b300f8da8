"""Which prompts an evaluation sends: those that no training split has held, in any wording that we can tell."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.prompts import prompts_in
from tracemill.dataset.questions import MANY_ROWS, question_of
from tracemill.dataset.records import Prompt, seeded_order
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.versions.manifest import TRAIN, VALIDATION
from tracemill.dataset.versions.reader import Version
from tracemill.storage import Storage
from tracemill.storage.tables import ids_in, read_table

_NAMES = ("conversation_id", "source", "source_id")


@dataclass(frozen=True)
class HeldOut:
    prompt: Prompt
    origin: str  # "validation" or "unused"
    context: list[int] | None = None  # the ids before one of its published turns, if it has several


class _Split:
    """The rows of a split. A row is known by its source's id too, since a new system prompt changes its own."""

    def __init__(self, versions: Sequence[Version], stem: str) -> None:
        shards = {file.identity: (version, file) for version in versions for file in version.files(f"{stem}-")}
        tables = [pa.table(dict.fromkeys(_NAMES, pa.array([], pa.string())))]
        for version, file in shards.values():
            with version.parquet(file) as shard:
                tables.append(shard.read(_NAMES).cast(tables[0].schema))
        rows = pa.concat_tables(tables)
        self._ids = pc.unique(rows["conversation_id"])
        self._names = pc.unique(_names(rows))

    def has(self, prompts: pa.Table) -> pa.ChunkedArray:
        return pc.or_(pc.is_in(prompts["id"], self._ids), pc.is_in(_names(prompts), self._names))


def _names(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(rows["source"], rows["source_id"], " ")


def held_out(
    storage: Storage, sources: Sequence[Staged], *, trained_on: Sequence[Version], version: Version | None, rows: int
) -> list[HeldOut]:
    """So many `rows` of each source: from the validation split of `version`, or else of those that are unused."""
    train = _Split(trained_on, TRAIN)
    validation = _Split([version] if version else [], VALIDATION)
    listed = [_listed(storage, staged, train, validation) for staged in sources]
    trained = [each.filter(each["trained"]) for each in listed]
    asked = {
        prompt.id: question_of(prompt.script)
        for staged, each in zip(sources, trained, strict=True)
        for prompt in _prompts(storage, staged, each)
    }
    # An opening that many rows have, such as "Hi", doesn't make them the same task.
    seen = {question for question, count in Counter(asked.values()).items() if count <= MANY_ROWS}
    duplicated = pa.chunked_array([chunk for each in trained for chunk in each["loose"].chunks], pa.uint64())

    chosen = []
    for staged, each in zip(sources, listed, strict=True):
        untrained = each.filter(pc.invert(pc.is_in(each["loose"], duplicated)))
        for origin, candidates in (("validation", untrained.filter(untrained["validation"])), ("unused", untrained)):
            prompts = _in_seeded_order(storage, staged, candidates, at_once=2 * rows)
            unseen = (prompt for prompt in prompts if question_of(prompt.script) not in seen)
            if found := [HeldOut(prompt, origin) for prompt in islice(unseen, rows)]:
                chosen += found
                break
    return chosen


def _listed(storage: Storage, staged: Staged, train: _Split, validation: _Split) -> pa.Table:
    """For each of a source's prompts, its place, its hashes and its split."""
    tables = []
    for number, part in enumerate(staged.parts):
        table = read_table(storage, part, ["id", "source", "source_id", "exact", "loose"])
        tables.append(
            table.append_column("part", [np.full(len(table), number)]).append_column("row", [np.arange(len(table))])
        )
    table = pa.concat_tables(tables)
    return table.append_column("trained", train.has(table)).append_column("validation", validation.has(table))


def _prompts(storage: Storage, staged: Staged, listed: pa.Table) -> Iterator[Prompt]:
    """In the source's order."""
    parts, rows = listed["part"].to_numpy(), listed["row"].to_numpy()
    for part in np.unique(parts):
        yield from prompts_in(read_table(storage, staged.parts[part]).take(np.sort(rows[parts == part])))


def _in_seeded_order(storage: Storage, staged: Staged, listed: pa.Table, at_once: int) -> Iterator[Prompt]:
    """Without duplicates. The order depends on the prompts alone, so each drafter is given the same ones."""
    _, distinct = np.unique(listed["loose"].to_numpy(), return_index=True)
    order = distinct[np.argsort(seeded_order(listed["exact"].to_numpy()[distinct], "evaluate"))]
    for start in range(0, len(order), at_once):
        batch = listed.take(order[start : start + at_once])
        by_id = {prompt.id: prompt for prompt in _prompts(storage, staged, batch)}
        yield from (by_id[id_] for id_ in batch["id"].to_pylist())


def with_later_turns(chosen: Iterable[HeldOut], version: Version) -> list[HeldOut]:
    """A published conversation is taken up at any one of its turns, so that long contexts get their share."""
    chosen = list(chosen)
    wanted = [each.prompt.id for each in chosen if each.origin == "validation" and each.prompt.script.follow_ups]
    contexts: dict[str, list[list[int]]] = {}
    for file in version.files(f"{VALIDATION}-") if wanted else ():
        rows = version.table(file)
        rows = rows.filter(pc.and_(pc.is_in(rows["conversation_id"], pa.array(wanted)), pc.equal(rows["sample"], 0)))
        columns = (rows["conversation_id"].to_pylist(), ids_in(rows["input_ids"]), rows["loss_mask"].to_pylist())
        for conversation, ids, mask in zip(*columns, strict=True):
            starts = np.flatnonzero(np.diff(mask, prepend=0) == 1)
            contexts.setdefault(conversation, []).extend(ids[:start].tolist() for start in starts)

    def at_a_turn(each: HeldOut) -> HeldOut:
        turns = sorted(contexts.get(each.prompt.id, ()), key=len)
        return replace(each, context=turns[int(each.prompt.id[:8], 16) % len(turns)]) if turns else each

    return list(map(at_a_turn, chosen))
