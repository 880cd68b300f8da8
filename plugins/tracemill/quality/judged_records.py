"""The journal's records with today's judgements, in place of any that are out of date."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from tracemill.dataset.conversation import Rules, advance_samples
from tracemill.dataset.journal import Index, read_traces
from tracemill.dataset.records import Asked, Generation, Prompt, Trace
from tracemill.errors import Stopped
from tracemill.quality.checks import CHECKS
from tracemill.quality.judge import Judge, Judgement, JudgementCache
from tracemill.storage import Storage, StorageError


class Unjudged(Exception):
    """A record was looked up that the recipe's own functions have yet to judge. `JudgedRecords.work_out` does that."""

    def __init__(self, record: Generation, asked: Asked) -> None:
        self.record = record
        self.asked = asked


class JudgedRecords:
    """A record counts as it was stored if it has today's fingerprint. Otherwise its judgement comes from the cache.

    If the cache has none, a look-up runs the built-in checks at once. It never runs the recipe's own checks and
    graders, which may be slow or fail, and raises Unjudged instead.
    """

    def __init__(self, storage: Storage, files: Iterable[str], judge: Judge) -> None:
        self.index = Index(storage, files)
        self._fingerprints = {checks.fingerprint for checks in judge.built_in.values()}
        self.cache = JudgementCache(storage, self._fingerprints)
        self.keys_with_wrong_prompts: set[str] = set()  # whose look-ups have left out a record for that reason
        self._storage = storage
        self._judge = judge
        self._new_traces: dict[str, Trace] = {}  # by record id; another conversation may come to share one
        self._new_folder = ""  # where those are being written
        self._open_file = ""
        self._open_traces: dict[str, Trace] = {}

    def add(self, trace: Trace, folder: str) -> None:
        """Let look-ups find a reply that is on its way into this folder of the journal."""
        if self._judge.has_own_functions:
            self._new_traces[trace.generation.id] = trace
            self._new_folder = folder
        self.index.add(trace.generation)

    def lookup(self, key: str, asked: Asked) -> list[Generation]:
        """A key's records, with both of their judgements. Raises Unjudged."""
        return [self.judged(record, asked) for record in self.checked(key, asked.prompt.mode)]

    def checked(self, key: str, mode: str | None = None) -> list[Generation]:
        """A key's records with the judgements of the built-in checks in a mode.

        Without a mode, a record counts as it is if any of today's modes has checked it, and is else checked in the mode
        of its source. A record that answers a wrong prompt is left out.
        """
        records = []
        for record in self.index.lookup(key):
            is_current = mode is None and record.checked_with in self._fingerprints
            checked = record if is_current else self._checked(record, mode or record.source)
            if checked:
                records.append(checked)
            else:
                self.keys_with_wrong_prompts.add(key)
        return records

    def judged(self, record: Generation, asked: Asked) -> Generation:
        """The record with the judgement of the recipe's own functions. Raises Unjudged."""
        judged = self._judged(record, asked)
        if judged is None:
            raise Unjudged(record, asked)
        return judged

    def work_out(self, unjudged: Unjudged, stop: threading.Event) -> None:
        """Run the recipe's own functions for one record. It may take long."""
        if stop.is_set():
            raise Stopped
        record = unjudged.record
        fingerprint = self._judge.own_fingerprint(record, unjudged.asked)
        if self.cache.get(record, fingerprint) is None:
            judgement = self._judge.by_own_functions(self._trace(record), unjudged.asked, stop)
            self.cache.put(record.id, fingerprint, judgement, place=record.file or self._new_folder)

    def judge_all(
        self, prompts: Callable[[], Iterable[Prompt]], rules: Mapping[str, Rules], stop: threading.Event
    ) -> None:
        """Work out every judgement that these prompts' conversations need, so that no look-up for them raises."""
        if not self._judge.has_own_functions:
            return
        self._judge.load(stop)
        try:
            # A new judgement may lead a conversation to other records, such as a resample's.
            while missing := self._find_unjudged(prompts(), rules):
                for unjudged in missing:
                    self.work_out(unjudged, stop)
                    self.cache.save_now_and_then()
        except BaseException:
            with suppress(StorageError):
                self.cache.save()
            raise
        self.cache.save()

    def _checked(self, record: Generation, mode: str) -> Generation | None:
        """None if the record answers a wrong prompt."""
        checks = self._judge.built_in.get(mode)
        if checks is None or record.checked_with == checks.fingerprint or not record.file:
            return record
        judgement = self.cache.get(record, checks.fingerprint) or self._check_with_its_file(record, mode)
        if judgement.wrong_prompt:
            return None
        return replace(
            record,
            faults=judgement.faults,
            reasoning_tokens=judgement.reasoning_tokens,
            checked_with=checks.fingerprint,
            score=None,
            judged_with="",
        )

    def _check_with_its_file(self, record: Generation, mode: str) -> Judgement:
        """The file's other records are checked too, since look-ups come in no order and a file is read whole."""
        traces = read_traces(self._storage, record.file)
        judgements = {record_id: self._judge.by_built_in_checks(trace, mode) for record_id, trace in traces.items()}
        for record_id, judgement in judgements.items():
            self.cache.put(record_id, self._judge.built_in[mode].fingerprint, judgement, place=record.file)
        self.cache.save()
        return judgements[record.id]

    def _judged(self, record: Generation, asked: Asked) -> Generation | None:
        """None if the judgement has yet to be worked out."""
        fingerprint = self._judge.own_fingerprint(record, asked)
        if record.judged_with == fingerprint:
            return record
        judgement = self.cache.get(record, fingerprint) if fingerprint else Judgement()
        if judgement is None:
            return None
        built_in_faults = [fault for fault in record.faults if fault in CHECKS]
        faults = (*built_in_faults, *judgement.faults)
        return replace(record, faults=faults, score=judgement.score, judged_with=fingerprint)

    def _find_unjudged(self, prompts: Iterable[Prompt], rules: Mapping[str, Rules]) -> list[Unjudged]:
        """They come file by file, so that each file is read once."""
        by_file = defaultdict[str, list[Unjudged]](list)

        def lookup(key: str, asked: Asked) -> list[Generation]:
            records = []
            for record in self.checked(key, asked.prompt.mode):
                judged = self._judged(record, asked)
                if judged is None:
                    by_file[record.file].append(Unjudged(record, asked))
                records.append(judged or record)
            return records

        for prompt in prompts:
            advance_samples(prompt, lookup, rules[prompt.source])
        return [unjudged for of_one_file in by_file.values() for unjudged in of_one_file]

    def _trace(self, record: Generation) -> Trace:
        if not record.file:
            return self._new_traces[record.id]
        if record.file != self._open_file:
            self._open_traces = read_traces(self._storage, record.file)
            self._open_file = record.file
        return self._open_traces[record.id]
