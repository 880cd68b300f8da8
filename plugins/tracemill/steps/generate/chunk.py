"""One attempt at a chunk: what storage still lacks of it, and how far it has got."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracemill.client.preflight.passes import revoke_passes
from tracemill.client.reply import PARSER_AWAY
from tracemill.dataset import journal
from tracemill.dataset.journal import unfinished
from tracemill.dataset.prompts import prompts_in
from tracemill.dataset.records import Prompt
from tracemill.errors import FatalError
from tracemill.steps.generate.breaker import Tripped
from tracemill.steps.generate.records import ChunkRecords, Unjudged
from tracemill.steps.generate.replay import require_no_mismatch
from tracemill.steps.generate.reporter import Reporter
from tracemill.steps.run import Run
from tracemill.storage.tables import read_table, values


@dataclass(frozen=True)
class Backlog:
    """A chunk's unfinished conversations, and all that storage has of them."""

    conversations: list[tuple[Prompt, int]]  # each with the number of its sample
    records: ChunkRecords
    stored_stretches: dict[str, list[unfinished.Stretch]]  # by key


class Attempt:
    def __init__(self, run: Run, index: int) -> None:
        plan = run.folder.plan()
        self._run = run
        self._chunk = plan.chunks[index]
        self._planned_journals = set(plan.journals)
        self._prompts = list(prompts_in(read_table(run.storage, self._chunk.prompts)))
        self.index = self._chunk.index
        self.last_index = len(plan.chunks) - 1
        self.journal_folder = journal.folder(run.id, self.index)
        self.rules = run.rules(plan.mendable)
        self.budget = run.budget(self.index)
        self.reporter = Reporter(run.folder, self._chunk, run.recipe.samplings, lambda: run.chat)

    @property
    def closed(self) -> str | None:
        """Why the run admits no more work, if it doesn't."""
        return self.budget.spent(self.reporter.progress.tokens)

    @property
    def has_follow_ups(self) -> bool:
        return any(prompt.script.follow_ups for prompt in self._prompts)

    def backlog(self) -> Backlog | None:
        """What storage says is left to do. None if nothing is, or may be done."""
        run, storage = self._run, self._run.storage
        require_no_mismatch(run.folder)
        self.budget.poll()
        journal.drain_spool(storage)
        own_files = journal.compact(storage, self.journal_folder)
        # Another run may have done this work since we planned it.
        newer_files = sorted(set(journal.of_other_runs(storage, run.id)) - self._planned_journals)
        records = ChunkRecords(run, [*self._chunk.journals, *newer_files, *own_files], self.journal_folder, self.rules)
        if not self.closed:  # else the servers are to be freed first, and validation judges the rest
            records.judge_stored(self._prompts)
        conversations = [
            (prompt, sample)
            for prompt in self._prompts
            for sample in range(self.rules[prompt.source].sampling.samples)
            if _is_unfinished(records, prompt, sample)
        ]
        self.reporter.expect([prompt.source for prompt, _ in conversations])
        if not conversations:
            self._delete_pieces(own_files)
        if not conversations or self.closed or run.is_paused:
            return None
        ids = {prompt.id for prompt, _ in conversations}
        pieces = unfinished.for_chunk(storage, run.id, self.index, ids, records.retired_sessions)
        return Backlog(conversations, records, pieces)

    def report(self, error: Exception | None = None) -> None:
        if isinstance(error, Tripped):
            self.reporter.progress.stopped_by = error.trip
        self.reporter.log(periodic=False)
        if error:
            self.reporter.save("failed", str(error))
        else:
            self.reporter.save("done")
        if isinstance(error, FatalError):  # a server may be at fault, as when the breaker trips
            revoke_passes(self._run.storage)

    def _delete_pieces(self, own_files: Sequence[str]) -> None:
        storage = self._run.storage
        pieces = storage.list(unfinished.chunk_folder(self._run.id, self.index))
        if pieces and not self._has_calls_to_parse(own_files):
            storage.delete(pieces)

    def _has_calls_to_parse(self, files: Sequence[str]) -> bool:
        if not any(prompt.script.tools for prompt in self._prompts):
            return False
        errors = (journal.read_generations(self._run.storage, file)["error"].drop_null() for file in files)
        return any(error.startswith(PARSER_AWAY) for column in errors for error in values(column))


def _is_unfinished(records: ChunkRecords, prompt: Prompt, sample: int) -> bool:
    try:
        return records.next_request(prompt, sample) is not None
    except Unjudged:
        return True
