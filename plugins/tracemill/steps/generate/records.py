"""A chunk's records: those that storage holds, and the new ones, each with its judgements."""

import threading
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tracemill.dataset import journal
from tracemill.dataset.conversation import Request, Rules, advance
from tracemill.dataset.records import Asked, Prompt, Trace
from tracemill.quality.judged_records import JudgedRecords, Unjudged
from tracemill.steps.run import Run
from tracemill.storage import StorageError

__all__ = ["ChunkRecords", "Unjudged"]


class ChunkRecords:
    """Users' checks and graders may be slow, so a look-up raises Unjudged rather than run them. See `work_out`."""

    def __init__(self, run: Run, files: Sequence[str], folder: str, rules: dict[str, Rules]) -> None:
        """`folder` is the place in the journal to which the chunk writes."""
        self._run = run
        self._folder = folder
        self._rules = rules
        self._records = JudgedRecords(run.storage, files, run.judge)
        run.judge.load(run.stop)

    @property
    def retired_sessions(self) -> set[str]:
        return self._records.index.retired

    @property
    def needs_judging(self) -> bool:
        return self._run.judge.has_own_functions

    def judge_stored(self, prompts: Sequence[Prompt]) -> None:
        self._records.judge_all(lambda: prompts, self._rules, self._run.stop)

    def next_request(self, prompt: Prompt, sample: int) -> Request | None:
        """None once the conversation is finished."""
        step = advance(prompt, sample, self._records.lookup, self._rules[prompt.source])
        return step if isinstance(step, Request) else None

    def add(self, trace: Trace, asked: Asked, writer: journal.Writer) -> Trace:
        """Check a new reply, and hand it to the writer."""
        try:
            trace = self._run.judge.built_in[asked.prompt.mode].checked(trace)
        finally:
            writer.append(trace)  # as it is, if a check raises; a later reader checks it
        self._records.add(trace, self._folder)
        return trace

    def with_judgement(self, trace: Trace, asked: Asked) -> Trace:
        return msgspec.structs.replace(trace, generation=self._records.judged(trace.generation, asked))

    def work_out(self, unjudged: Unjudged, stop: threading.Event) -> None:
        """Run the users' code for one record. It may take long, so call this in a thread."""
        self._records.work_out(unjudged, stop)

    def save_now_and_then(self) -> None:
        self._records.cache.save_now_and_then()

    def save(self) -> None:
        with suppress(StorageError):  # the judgements can be worked out again
            self._records.cache.save()
