"""Judgements: what checks and graders find in a reply, how that is worked out, and where it is kept.

A reply has up to two. One is by the built-in checks. The other is by the recipe's own checks and its source's grader,
which may be slow, and may look at the prompt's row too.

A fingerprint is a digest of all that a judgement follows from, apart from the reply. A judgement is out of date when
it was made under another fingerprint than today's.
"""

import dataclasses
import threading
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import msgspec

from tracemill.dataset.migrations.replies import judgements_by_file, prompt_fault
from tracemill.dataset.records import LIST_END, Asked, Generation, Trace
from tracemill.digest import digest
from tracemill.model.messages import openai_message
from tracemill.quality.checker import BuiltInChecks, read_reply
from tracemill.quality.grading import load_grader, right_reply
from tracemill.quality.runner import Runner
from tracemill.quality.user_functions import Candidate, Function, load_function
from tracemill.recipe import Recipe, Source
from tracemill.storage import Storage, documents

_ROOT = "work/findings/own"
_SAVE_SECONDS = 5
_RECORD_ID_LENGTH = 32


class Judgement(msgspec.Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    faults: tuple[str, ...] = ()
    score: float | None = None
    # Only the built-in checks tell these:
    reasoning_tokens: int | None = None
    wrong_prompt: bool = False  # the reply answers another prompt than its conversation gives, so it doesn't count

    @property
    def is_built_in(self) -> bool:
        return self.reasoning_tokens is not None


class Judge:
    """Works judgements out. Call `load` before any method that needs the recipe's own checks or graders."""

    def __init__(self, recipe: Recipe, built_in: dict[str, BuiltInChecks]) -> None:
        self.built_in = built_in  # by mode
        self.has_own_functions = bool(recipe.validation.custom) or any(source.grade for source in recipe.sources)
        self._recipe = recipe
        self._runner = Runner()
        self._is_loaded = False

    def load(self, stop: threading.Event) -> None:
        if self._is_loaded:
            return
        self._checks = {
            name: load_function(
                given, self._runner, stop, key=f"validate.custom.{name}", title=f"The check {name}", convert=bool
            )
            for name, given in self._recipe.validation.custom.items()
        }
        self._graders = {source.label: load_grader(source, self._runner, stop) for source in self._recipe.sources}
        self._is_loaded = True

    def user_code(self) -> dict[str, str]:
        """A digest of each of the recipe's own functions, by its place in the recipe."""
        if not self.has_own_functions:
            return {}
        functions = {f"validate.custom.{name}": check for name, check in self._checks.items()}
        for source in self._recipe.sources:
            if not isinstance(source.grade, str) and (grader := self._graders[source.label]):
                functions[f"sources.{source.label}.grade"] = grader
        return {place: function.code[:12] for place, function in functions.items()}

    def close(self) -> None:
        """End the runner's child. Another starts if anything is judged after this."""
        self._runner.close()

    def by_built_in_checks(self, trace: Trace, mode: str) -> Judgement:
        """For a reply that was stored under another fingerprint, whose prompt may therefore be at fault too."""
        checks = self.built_in[mode]
        record = checks.checked(trace).generation
        chat = checks.chat()
        fault = prompt_fault(
            chat, trace, lambda: read_reply(chat, trace).asked, had_other_arguments=checks.had_other_arguments
        )
        return Judgement(
            faults=(*record.faults, "prompt_incomplete") if fault == "incomplete" else record.faults,
            reasoning_tokens=record.reasoning_tokens,
            wrong_prompt=fault == "wrong",
        )

    def own_fingerprint(self, record: Generation, asked: Asked) -> str:
        """That of the recipe's own checks and the grader. It is empty if none of them applies to this reply."""
        if not self.has_own_functions or record.finish_reason != "stop":
            return ""
        grader = self._grader(asked)
        if not self._checks and not grader:
            return ""
        prompt = asked.prompt
        row = None
        if self._checks or (grader and grader.sees_the_row):
            row = (prompt.source, prompt.source_id, asked.sample, prompt.metadata)
        checks_code = [(name, check.code) for name, check in self._checks.items()]
        grader_code = grader.code if grader else None
        return digest(self.built_in[prompt.mode].fingerprint, checks_code, grader_code, prompt.reference, row)[:16]

    def by_own_functions(self, trace: Trace, asked: Asked, stop: threading.Event) -> Judgement:
        """Raises if a check or the grader gives no result, so that no such failure is remembered."""
        candidate = self._candidate(trace, asked)
        faults = tuple(name for name, check in self._checks.items() if check.call(candidate, stop))
        grader = self._grader(asked)
        if grader is None:
            return Judgement(faults)
        if not grader.sees_the_row:  # a built-in grader, which needs the stored reference to tell a list from text
            candidate = dataclasses.replace(candidate, reference=asked.prompt.reference)
        return Judgement(faults, score=grader.call(candidate, stop))

    def passes_its_own_reference(self, source: Source, source_id: str, reference: str, stop: threading.Event) -> bool:
        """Whether the source's built-in grader gives 1 to a reply that repeats the reference's answer."""
        self.load(stop)
        grader = self._graders[source.label]
        assert grader and isinstance(source.grade, str)
        candidate = Candidate(
            messages=[],
            reasoning="",
            content=right_reply(source.grade, reference),
            tool_calls=[],
            prompt_ids=[],
            output_ids=[],
            source=source.label,
            source_id=source_id,
            reference=reference,
        )
        return bool(grader.call(candidate, stop) == 1)

    def _candidate(self, trace: Trace, asked: Asked) -> Candidate:
        prompt = asked.prompt
        reading = read_reply(self.built_in[prompt.mode].chat(), trace)
        reply = reading.message()
        return Candidate(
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
            reference=None if prompt.reference is None else prompt.reference.removesuffix(LIST_END),
        )

    def _grader(self, asked: Asked) -> Function | None:
        """Only the last turn has a grader, since a reference is the answer to the whole conversation."""
        return self._graders.get(asked.prompt.source) if asked.is_last_turn else None


class _Document(msgspec.Struct):
    """The judgements of one chunk's records."""

    judgements: dict[str, Judgement]  # by entry: the record's id, and then the fingerprint


class _Unsaved(NamedTuple):
    document: str
    entry: str
    judgement: Judgement


class JudgementCache:
    """Records never change, so a judgement that is made after its record was stored is kept beside the journal."""

    def __init__(self, storage: Storage, built_in: set[str]) -> None:
        """`built_in` has the fingerprints of today's built-in checks."""
        self._storage = storage
        self._built_in = built_in
        self._known: dict[str, Judgement] = {}  # by entry
        self._distinct: dict[Judgement, Judgement] = {}  # a million records have few different ones between them
        self._files_read: set[str] = set()
        self._documents_read: set[str] = set()
        self._unsaved: list[_Unsaved] = []
        self._saving = threading.Lock()
        self._saved_at = time.monotonic()

    def get(self, record: Generation, fingerprint: str) -> Judgement | None:
        if record.file and record.file not in self._files_read:
            self._read_for(record.file)
        return self._known.get(record.id + fingerprint)

    def put(self, record_id: str, fingerprint: str, judgement: Judgement, place: str) -> None:
        """`place` is the record's journal file, or its chunk's folder in the journal."""
        entry = record_id + fingerprint
        self._remember(entry, judgement)
        self._unsaved.append(_Unsaved(_document_for(place), entry, judgement))

    def save_now_and_then(self) -> None:
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """Any thread may call this, while another calls `put`."""
        with self._saving:
            batch = self._unsaved.copy()
            by_document = defaultdict[str, dict[str, Judgement]](dict)
            for unsaved in batch:
                by_document[unsaved.document][unsaved.entry] = unsaved.judgement
            for document, judgements in by_document.items():
                documents.update(self._storage, document, _Document, partial(_merged, judgements))
            del self._unsaved[: len(batch)]
            self._saved_at = time.monotonic()

    def _read_for(self, file: str) -> None:
        document = _document_for(file)
        if document not in self._documents_read:
            for entry, judgement in _read(self._storage, document).items():
                # Each revision of the built-in checks leaves an entry for every record, too many to hold them all.
                if not judgement.is_built_in or entry[_RECORD_ID_LENGTH:] in self._built_in:
                    self._remember(entry, judgement)
            self._documents_read.add(document)
        for entry, fields in judgements_by_file(self._storage, file, self._built_in).items():
            self._remember(entry, Judgement(**fields))
        self._files_read.add(file)

    def _remember(self, entry: str, judgement: Judgement) -> None:
        self._known[entry] = self._distinct.setdefault(judgement, judgement)


def judgements_of_chunk(storage: Storage, folder: str) -> dict[str, Judgement]:
    """By record id, the first judgement that the recipe's own functions gave to each record of a chunk.

    It is for an onlooker, who can't load those functions to learn today's fingerprint.
    """
    first: dict[str, Judgement] = {}
    for entry, judgement in _read(storage, _document_for(folder)).items():
        if not judgement.is_built_in:
            first.setdefault(entry[:_RECORD_ID_LENGTH], judgement)
    return first


def _document_for(place: str) -> str:
    """By the run and chunk of a place in the journal, since a record's file has no name until it is compacted."""
    run, chunk = place.split("/")[2:4]
    return f"{_ROOT}/{run}/{chunk}.json"


def _read(storage: Storage, document: str) -> dict[str, Judgement]:
    stored = documents.read(storage, document, _Document)
    return stored.judgements if stored else {}


def _merged(new: dict[str, Judgement], stored: _Document | None) -> _Document:
    return _Document(stored.judgements | new if stored else new)
