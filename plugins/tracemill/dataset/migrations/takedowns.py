"""What `forget` needs to know of prompts and takedowns that were stored without the marks of `origins`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa

from tracemill.dataset.origins import (
    between,
    folded,
    gist,
    script_of,
    template_words,
    text_marks,
    turn_marks,
    without_template,
)
from tracemill.dataset.prompts import prompts_in
from tracemill.dataset.records import ORIGINS, Script, Trace
from tracemill.dataset.runs.folder import RUNS, RunFolder
from tracemill.dataset.runs.settings import read_settings
from tracemill.dataset.versions.reader import Version
from tracemill.digest import digest
from tracemill.model.messages import Message
from tracemill.model.words import normalized, words_of
from tracemill.recipe import Recipe
from tracemill.recipe.sources import Replace, Source
from tracemill.storage import Storage
from tracemill.storage.tables import read_table, values

UNMARKED_ROW = (
    "No run has read the row {id!r} since the upgrade, so it is known by its words and not by its cells. "
    "Take it out of its source too, or a template that prints other columns would bring it back."
)
_FIRST_WORDS = 30  # an example may be shortened


class UnmarkedPrompts:
    """Works out a prompt's gist from its text, by taking off the system prompts and templates of its source."""

    def __init__(self, storage: Storage, versions: Sequence[Version], recipe: Recipe) -> None:
        self._storage = storage
        self._versions = versions
        self._systems: dict[str, set[str]] = defaultdict(set)
        self._templates: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        runs = filter(None, (read_settings(RunFolder(storage, run)) for run in storage.folders(RUNS)))
        stored = [settings.recipe for settings in runs] + [version.manifest.recipe for version in versions]
        # Only the sources, since a manifest's recipe has been made private, and may no longer be valid as a whole.
        earlier = (Source.model_validate(source) for each in stored for source in each["sources"])
        for source in (*recipe.sources, *earlier):
            if isinstance(source.system, Replace):
                self._systems[source.label].add(source.system.replace)
            self._templates[source.label].add(tuple(template_words(source.template)))

    def completed(self, origins: pa.Table, key: str) -> pa.Table:
        """`origins`, as they were read from the staged file at `key`; or if that has no marks, guessed origins."""
        if "row" in origins.column_names:
            return origins
        table = read_table(self._storage, key)
        for name in {"metadata", "reference"} - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
        rows = [
            row | {"source_id": prompt.source_id, "turns": turn_marks(prompt.script)}
            for prompt in prompts_in(table)
            for row in self._guessed(prompt.source, prompt.id, prompt.script)
        ]
        return pa.Table.from_pylist(rows, ORIGINS)

    def origins_of(self, traces: Iterable[Trace]) -> pa.Table:
        """Guessed origins of the conversations that only the journal has, each from its longest record."""
        lengths: dict[str, int] = {}
        guesses: dict[str, list[dict[str, Any]]] = {}
        for trace in traces:
            record = trace.generation
            if len(trace.messages) > lengths.get(record.conversation, 0):
                lengths[record.conversation] = len(trace.messages)
                guesses[record.conversation] = self._guessed(record.source, record.conversation, script_of(trace))
        return pa.Table.from_pylist([row for rows in guesses.values() for row in rows], ORIGINS)

    def examples_of(self, sightings: pa.Table, traces: Iterable[Trace]) -> set[str]:
        """The texts of the manifests' unmarked examples that show a forgotten row, given its sightings and replies."""
        places = set(zip(values(sightings["source"]), values(sightings["source_id"]), strict=True))
        examples = [
            (source.name, example)
            for version in self._versions
            for source in version.manifest.sources
            for example in source.reading.examples.values()
            if example.row is None
        ]
        if not examples:
            return set()
        found = {example.text for source, example in examples if (source, example.source_id) in places}
        words = {example.text: f" {words_of(example.text)} " for _, example in examples}
        for trace in traces:
            question = next(message.content for message in trace.messages if message.role == "user")
            for template in self._templates_of(trace.generation.source):
                own_words = words_of(without_template(folded(question), template)).split()
                opening = " ".join(own_words[:_FIRST_WORDS])
                found.update(text for text in words if f" {opening} " in words[text])
        return found

    def _guessed(self, source: str, conversation: str, script: Script) -> list[dict[str, Any]]:
        """One origin for each template that may have made the script."""
        said = [m for m in script.said if m.role != "system" or m.content not in self._systems[source]]
        question = next(message.content for message in reversed(said) if message.role == "user")
        stretches = {folded(text) for text in (question, *question.split("\n\n"))}
        return [
            {
                "source": source,
                "conversation": conversation,
                "gist": gist(said, script.tools, template),
                "texts": text_marks(said, (cell for text in stretches for cell in between(template, text))),
            }
            for template in self._templates_of(source)
        ]

    def _templates_of(self, source: str) -> set[tuple[str, ...]]:
        return self._templates[source] or {()}


def has_forgotten_beginning(said: Iterable[Message], beginnings: Collection[str]) -> bool:
    """A takedown of 0.2 holds a digest of its conversation up to a user's turn, without replies, case or spacing."""
    if not beginnings:
        return False
    so_far = ""
    for message in said:
        if message.role in ("system", "user"):
            so_far = digest(so_far, message.role, normalized(message.content))
        if message.role == "user" and so_far in beginnings:
            return True
    return False
