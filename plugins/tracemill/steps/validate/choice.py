"""Which records make up each selected conversation."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.conversation import Finished, Request, Rules, advance_samples
from tracemill.dataset.journal import unfinished
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.questions import question_of
from tracemill.dataset.records import VERDICTS, Asked, Generation, Prompt, Verdict
from tracemill.dataset.runs.results import ReplaySummary, Spending
from tracemill.dataset.sessions import read_session
from tracemill.quality.judged_records import JudgedRecords
from tracemill.quality.proofs import Proofs
from tracemill.recipe import Recipe
from tracemill.steps.validate.rows import Rows, left_out
from tracemill.steps.validate.spending import Ledger
from tracemill.steps.validate.statistics import ConversationCounts
from tracemill.storage import Storage
from tracemill.storage.tables import to_table

_ROWS_AS_OBJECTS = 2000  # few enough to stay in the processor's cache


@dataclass(frozen=True)
class Choice:
    verdicts: list[pa.Table]
    conversations: dict[str, ConversationCounts]  # by source
    replay: ReplaySummary
    sessions: list[str]  # that made the chosen records
    files: list[str]  # of the journal, that hold any record of the selected prompts
    spending: Spending
    begun: int  # pending replies that have some of their tokens


def choose(
    storage: Storage,
    selection: list[str],
    records: JudgedRecords,
    *,
    rules: dict[str, Rules],
    recipe: Recipe,
    ledger: Ledger,
    stop: threading.Event,
) -> Choice:
    records.judge_all(partial(prompts_of, storage, selection), rules, stop)
    chooser = _Chooser(storage, records, recipe, ledger)
    for prompt in prompts_of(storage, selection):
        chooser.add(prompt, rules[prompt.source])
    return chooser.finish()


class _Chooser:
    """Takes the selected prompts one by one, and gathers their rows and what there is to count."""

    def __init__(self, storage: Storage, records: JudgedRecords, recipe: Recipe, ledger: Ledger) -> None:
        self._storage = storage
        self._records = records
        self._has_split = recipe.output.validation_share > 0
        self._unfinished_tokens = unfinished.tidy(storage, records.checked, records.index.retired)  # by key
        self._proofs = Proofs(storage, recipe.validation.replay.tolerance)
        self._ledger = ledger
        self._rows = Rows()
        self._tables: list[pa.Table] = []
        self._verdicts: list[Verdict] = []  # that are in no table yet
        self._conversations = defaultdict[str, ConversationCounts](ConversationCounts)
        self._sessions: set[str] = set()
        self._files: set[str] = set()
        self._discarded_keys: set[str] = set()
        self._begun_keys: set[str] = set()  # of pending replies
        self._waiting_keys: set[str] = set()  # also of requests that have failed, which the next run goes on with

    def add(self, prompt: Prompt, rules: Rules) -> None:
        stored: list[Generation] = []
        steps = advance_samples(prompt, partial(self._look_up, stored), rules)
        finished = [step for step in steps if isinstance(step, Finished)]
        if len(finished) == len(steps):
            self._add_finished(prompt, finished, stored, rules)
            return
        self._conversations[prompt.source].pending += 1
        self._ledger.note_unfinished(stored)
        for step in steps:
            if isinstance(step, Request) and step.key in self._unfinished_tokens:
                self._begun_keys.add(step.key)

    def finish(self) -> Choice:
        self._move_verdicts_to_a_table()
        index = self._records.index
        session_ids = sorted(self._sessions)
        sessions = [session for id_ in session_ids if (session := read_session(self._storage, id_))]
        replay = self._proofs.summary(sessions)
        is_of_these_sessions = pc.is_in(index.replies["session"], pa.array(session_ids, pa.string()))
        spending = self._ledger.close(
            made=index.replies.select(["id", "paid_tokens"]).filter(is_of_these_sessions),
            discarded=sum(index.discarded_tokens[key] for key in self._discarded_keys),
            unfinished=sum(self._unfinished_tokens[key] for key in self._waiting_keys),
            preflight=sum(session.preflight_tokens for session in sessions),
            replay=replay.tokens,
        )
        return Choice(
            verdicts=self._tables,
            conversations=self._conversations,
            replay=replay,
            sessions=session_ids,
            files=sorted(self._files),
            spending=spending,
            begun=len(self._begun_keys),
        )

    def _look_up(self, stored: list[Generation], key: str, asked: Asked) -> list[Generation]:
        """Adds the records that it finds to `stored`."""
        records = self._records.lookup(key, asked)
        stored += records
        if key in self._records.index.discarded_tokens:
            self._discarded_keys.add(key)
        if key in self._unfinished_tokens:
            self._waiting_keys.add(key)
        for record in records:
            self._files.add(record.file)
            self._proofs.note(record)
        return records

    def _add_finished(self, prompt: Prompt, samples: list[Finished], stored: list[Generation], rules: Rules) -> None:
        counts = self._conversations[prompt.source]
        low_samples = left_out(samples, rules.keep)
        question = question_of(prompt.script) if self._has_split else 0
        verdicts: list[Verdict] = []
        chosen: list[Generation] = []
        low_records: list[str] = []
        for sample, finished in enumerate(samples):
            is_low = sample in low_samples
            made = self._rows.of(prompt, sample, finished, rules, low_score=is_low, question=question)
            verdicts += self._proofs.applied_to(made.rows, finished.records)
            counts.add(prompt, finished, made.shared_turns)
            chosen += finished.records
            if is_low:
                low_records += [record.id for record in finished.records]
        if not verdicts:
            counts.shared_prompts += 1
        for record in chosen:
            self._sessions.add(record.session)
            self._sessions.update(record.earlier_sessions)
        self._ledger.note_finished(stored, chosen, low_records, rules)
        self._verdicts += verdicts
        if len(self._verdicts) >= _ROWS_AS_OBJECTS:
            self._move_verdicts_to_a_table()

    def _move_verdicts_to_a_table(self) -> None:
        self._tables.append(to_table(self._verdicts, VERDICTS))
        self._verdicts.clear()
