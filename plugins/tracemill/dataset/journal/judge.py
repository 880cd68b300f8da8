"""Custom checks and graders. They see a reply's prompt row too, so what they find belongs to the two together."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

import msgspec

from tracemill.dataset.journal.checker import Checker, read_reply
from tracemill.dataset.journal.files import read_traces
from tracemill.dataset.records import Asked, Generation, Trace
from tracemill.dataset.storage import Storage, documents
from tracemill.model.checks import CHECKS
from tracemill.model.digest import digest
from tracemill.model.grading import Grader, load_grader
from tracemill.model.messages import openai_message
from tracemill.model.user_functions import Candidate, load_function
from tracemill.recipe import Recipe


class Judgement(NamedTuple):
    faults: tuple[str, ...] = ()
    score: float | None = None

    def given_to(self, record: Generation, mark: str) -> Generation:
        faults = (*(fault for fault in record.faults if fault in CHECKS), *self.faults)
        return msgspec.structs.replace(record, faults=faults, score=self.score, judged_with=mark)


class Judge:
    def __init__(self, recipe: Recipe, checkers: dict[str, Checker]) -> None:
        self._checkers = checkers
        self._checks = {
            name: load_function(given, f"validate.custom.{name}", f"The check {name}")
            for name, given in recipe.validation.custom.items()
        }
        self._code = [(name, check.code) for name, check in self._checks.items()]
        self._graders = {source.label: grader for source in recipe.sources if (grader := load_grader(source))}
        self.is_idle = not self._checks and not self._graders

    def mark(self, record: Generation, asked: Asked) -> str:
        """A digest of all that a judgement follows from, beside the record. Empty if there is nothing to judge."""
        prompt, grader = asked.prompt, self._grader(asked)
        if record.finish_reason != "stop" or not (self._checks or grader):
            return ""
        row = (prompt.source, prompt.source_id, asked.sample, prompt.metadata)
        seen = row if self._checks or (grader and grader.sees_the_row) else None
        form = self._checkers[prompt.source].fingerprint
        return digest(form, self._code, grader and grader.code, prompt.reference, seen)[:16]

    def judge(self, trace: Trace, asked: Asked) -> Judgement:
        """Raises if a user's function does."""
        prompt, grader = asked.prompt, self._grader(asked)
        reading = read_reply(self._checkers[prompt.source].chat(), trace)
        reply = reading.message()
        candidate = Candidate(
            messages=[openai_message(message) for message in reading.asked],
            reasoning=reply.reasoning_content or "",
            content=reply.content,
            tool_calls=openai_message(reply).get("tool_calls", []),
            prompt_ids=trace.prompt_ids.tolist(),
            output_ids=trace.output_ids.tolist(),
            source=prompt.source,
            source_id=prompt.source_id,
            sample=asked.sample,
            metadata=msgspec.json.decode(prompt.metadata or "{}"),
            reference=prompt.reference,
        )
        faults = tuple(name for name, check in self._checks.items() if check(candidate))
        return Judgement(faults, grader.score(candidate) if grader else None)

    def _grader(self, asked: Asked) -> Grader | None:
        """A reference is the answer to the whole conversation."""
        grader = self._graders.get(asked.prompt.source)
        return grader if grader and asked.turn == len(asked.prompt.script.follow_ups) else None


class _Stored(msgspec.Struct):
    judgements: dict[str, Judgement]  # by a record's id and the mark


class Judgements:
    """Those of records that were judged otherwise when they were made. Each is worked out once, and stored."""

    def __init__(self, storage: Storage, judge: Judge) -> None:
        self._storage, self._judge = storage, judge
        self._known: dict[str, dict[str, Judgement]] = {"": {}}  # by journal file
        self._missing: dict[str, dict[str, tuple[str, Asked]]] = defaultdict(dict)
        self._gathering = False
        self.unfiled: dict[str, Trace] = {}  # just made, and perhaps shared by another conversation

    def current(self, record: Generation, asked: Asked) -> Generation:
        if record.judged_with == (mark := "" if self._judge.is_idle else self._judge.mark(record, asked)):
            return record
        if not mark:
            return Judgement().given_to(record, mark)
        if (name := record.id + mark) not in (known := self._of(record.file)):
            self._missing[record.file][name] = (record.id, asked)
            if self._gathering:
                return record
            self._work_out()
        return known[name].given_to(record, mark)

    def settle(self, walk: Callable[[], Iterable[object]]) -> None:
        """Have ready all that `walk` asks for, reading each file once. A new verdict may lead it to other records."""
        while not self._judge.is_idle:
            self._gathering = True
            for _ in walk():
                pass
            self._gathering = False
            if not self._missing:
                return
            self._work_out()

    def _of(self, file: str) -> dict[str, Judgement]:
        if file not in self._known:
            stored = documents.read(self._storage, _key(file), _Stored)
            self._known[file] = stored.judgements if stored else {}
        return self._known[file]

    def _work_out(self) -> None:
        while self._missing:
            file, wanted = self._missing.popitem()
            traces, known = read_traces(self._storage, file) if file else self.unfiled, self._known[file]
            known |= {name: self._judge.judge(traces[id_], asked) for name, (id_, asked) in wanted.items()}
            if file:
                documents.write(self._storage, _key(file), _Stored(known))


def _key(file: str) -> str:
    return f"work/findings/own/{PurePosixPath(file).stem}.json"
