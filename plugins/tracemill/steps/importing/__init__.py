"""Take replies that another tool has made into the journal, under the keys that a run would have given them.

    files --rows--> a pile on disk --matching--> the records that are taken --> an import's session and journal files

It begins a dry run, and uses that run's settings and staged prompts. Later runs find the records as they find any.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tracemill.dataset import journal
from tracemill.dataset.imports import new_import
from tracemill.dataset.journal.files import table_of
from tracemill.dataset.origins import store_origins
from tracemill.dataset.records import Trace
from tracemill.dataset.sessions import Import, Session, remember_session, write_session
from tracemill.dataset.state import DatasetState
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.importing.matching import Matcher, Taken
from tracemill.steps.importing.pile import Left, Pile, pile_on_disk
from tracemill.steps.importing.rows import RowReader
from tracemill.steps.importing.sampling import Statement
from tracemill.steps.prepare import prepare
from tracemill.steps.run import Run
from tracemill.steps.stage import stage, stage_whole
from tracemill.storage import Storage, open_storage
from tracemill.storage.hold import runs_kept_out
from tracemill.storage.tables import read_table, store_table
from tracemill.wording import counted

log = logging.getLogger(__name__)

_FILE_TOKENS = 2_000_000  # a reader holds a journal file whole
_FILE_REPLIES = 5000


@dataclass(frozen=True)
class Account:
    """What an import has taken, or would take."""

    imported: int
    retokenized: int
    tokens: int
    cut: int  # of the taken replies, those that a run will continue
    left: list[Left]  # by reason, commonest first
    unread_sources: list[str]  # whose unread rows may have the prompts of replies that are left
    session: str | None  # None unless something was stored

    @property
    def taken(self) -> int:
        return self.imported + self.retokenized


def import_replies(
    recipe: Recipe,
    files: Sequence[Path],
    connections: Connections | None = None,
    *,
    sampling: str | None = None,
    retokenize: bool = False,
    within_limits: bool = False,
    apply: bool = False,
) -> Account:
    """`sampling` says how the replies were drawn, where their rows don't. If it is interrupted, call it again.

    With `within_limits`, a reply that matches no prompt has no source read beyond its limit.
    """
    statement = Statement.parse(sampling)
    for file in files:
        if not file.is_file():
            raise UsageError(f"{file} is not a file. For a folder, name its files, as in {file}/*.jsonl.")
    with ExitStack() as stack:
        storage = stack.enter_context(_held(recipe, connections)) if apply else None
        run = prepare(recipe, connections=connections, dry=True)
        if run.chat.template is None:
            raise UsageError(
                f"{recipe.model.path} has no chat template, so only a server can render its prompts, and no reply can "
                "be held against them. Name a template in model.chat_template."
            )
        staged = [stage(run, source.label) for source in recipe.sources]
        pile = stack.enter_context(pile_on_disk())
        reader = RowReader(run.chat, retokenize)
        for file in files:
            reader.read(file, pile)
        if reader.has_replies_by_id:  # only a whole source shows that no other row has an id
            staged = [each if each.reading.whole else stage_whole(run, each.source) for each in staged]
        taken = Taken()
        matcher = Matcher(run, pile, statement, staged, taken)
        for part in (part for each in staged for part in each.parts):
            matcher.match(part)
        unread = [each.source for each in staged if not each.reading.whole]
        if not within_limits:
            for label in unread:
                _match_beyond_the_limit(run, label, pile, statement, taken)
        session = None
        if storage and taken.origins:
            imported = Import([file.name for file in files], list(taken.samplings), list(taken.samplings.values()))
            session = new_import(imported)
            _store(storage, run, session, taken.rows, pile)
        return Account(
            imported=taken.origins["imported"],
            retokenized=taken.origins["retokenized"],
            tokens=taken.tokens,
            cut=taken.cut,
            left=pile.left(run.chat.decode),
            unread_sources=unread if within_limits and pile.unmatched() else [],
            session=session.id if session else None,
        )


def _match_beyond_the_limit(run: Run, label: str, pile: Pile, statement: Statement, taken: Taken) -> None:
    """A run prefers the prompts that have a reply, wherever in the source they are."""
    if not (unmatched := pile.unmatched()):
        return
    log.info(
        "%s no prompt so far, so all of %s is read. --within-limits spares that.",
        counted(unmatched, "reply matches", "replies match"),
        label,
    )
    try:
        whole = stage_whole(run, label)
    except FatalError as error:
        raise FatalError(f"{error}\nThat is beyond the source's limit. --within-limits imports without it.") from None
    matcher = Matcher(run, pile, statement, [whole], taken)
    for part in whole.parts:
        matcher.match(part)
        if not pile.unmatched():
            return


@contextmanager
def _held(recipe: Recipe, connections: Connections | None) -> Iterator[Storage]:
    """A run beside the import would pay for the same prompts, and `forget` would miss the new records."""
    with runs_kept_out(open_storage(recipe.uri, recipe.output.connection, connections), "import") as kept_out:
        if kept_out.rival:
            raise FatalError(
                f"{kept_out.rival.name} is under way. Let it end, or end it with `tracemill finish`; then try again."
            )
        journal.drain_spool(kept_out.storage)
        yield kept_out.storage


def _store(storage: Storage, run: Run, session: Session, rows_taken: dict[str, list[int]], pile: Pile) -> None:
    """The records go last, so that none is ever without what is needed to find, score, discard or forget it."""
    assert session.imported
    DatasetState(storage).pin(DatasetState(run.storage).notes())
    for part, rows in rows_taken.items():
        store_origins(storage, read_table(run.storage, part).take(rows))
    write_session(storage, session)
    remember_session(session.id, run.ref)
    for chunk, settings_key in enumerate(session.imported.settings_keys):
        for batch in _batches(pile.taken(settings_key)):
            records = (replace(trace.generation, run=session.run, session=session.id) for trace in batch)
            traces = [replace(trace, generation=record) for trace, record in zip(batch, records, strict=True)]
            store_table(storage, journal.folder(session.run, chunk), table_of(traces))


def _batches(traces: Iterator[Trace]) -> Iterator[list[Trace]]:
    batch: list[Trace] = []
    tokens = 0
    for trace in traces:
        batch.append(trace)
        tokens += len(trace.prompt_ids) + len(trace.output_ids)
        if tokens >= _FILE_TOKENS or len(batch) == _FILE_REPLIES:
            yield batch
            batch = []
            tokens = 0
    if batch:
        yield batch
