"""Account for each column of a source, and stop where the evidence says that an unused one belongs to the prompt."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from tracemill.errors import FatalError
from tracemill.recipe import Source
from tracemill.sources.cells import at_path, is_empty, is_wordy, structured, texts_in, top_column
from tracemill.sources.companions import PASSAGES
from tracemill.sources.options import OPTION_LISTS, lettered, option_columns
from tracemill.sources.rows import column_name
from tracemill.sources.shapes import PROMPT_COLUMNS, Found
from tracemill.sources.templating import slot_for, slot_for_options

Use = Literal["prompt", "answer", "label", "ignored", "unused"]

# By any word of the column's name.
_ANSWER = re.compile(
    "answers?|answerkey|outputs?|responses?|solutions?|completions?|chosen|rejected|references?|targets?|reasoning|"
    "rationales?|explanations?|generations?|generated|reply|replies|gold|truth|expected|feedback|critique|judge?ments?|"
    "cot|thoughts?|predictions?|traces?|tests?|patch|translations?|proof|rubric|reward|verifier|assistant|correct|"
    r"distractor\d|summary|highlights"
)
# By its last word, which says what it is: `source_text` is a text, and `text_source` a source.
_LABEL = re.compile(
    "ids?|uuid|uid|idx|index|hash|key|name|source|src|origin|dataset|subset|split|url|uri|link|path|file|filename|"
    "licen[cs]e|lang|language|locale|category|categories|subject|topics?|domain|tags?|type|kind|class|labels?|level|"
    "difficulty|ability|scores?|ratings?|rank|quality|votes?|weight|count|length|len|tokens|num|date|time|timestamp|"
    "created|updated|year|version|model|generator|author|annotator|reviewer|user|status|seed|temperature|method|"
    "meta|metadata|info|config|ref|unnamed"
)
_SIDE_NOTES = ("comment", "comments", "note", "notes")
# These belong to any prompt. The rest belong to a question that stands by itself, and a conversation may repeat them.
_TELLING = {
    *(*PASSAGES, "contexts", "passages", "documents", "table", "history", "instances", "starter_code"),
    *("system", "system_prompt", "follow_ups"),
}
_TELLING_BESIDE_A_QUESTION = {
    *(*PROMPT_COLUMNS, "instructions", "definition", "inputs", "content", "body", "turns"),
    *("sentence", "sentence1", "premise", "hypothesis", "dialogue", "background", "schema"),
}
_TELLING_ENDING = re.compile(r".*_(contexts?|passages?)")
_TOOL_SETS = "involved_classes"  # BFCL's names for tools whose schemas are in other files
_BEFORE_THE_QUESTION = {*PASSAGES, "instruction", "instructions", "definition", "background", "premise", "history"}
_ADDED_TO_ANY_TEMPLATE = {"history", "tools", "functions", "system", "system_prompt"}
_MOST_COLUMNS, _MOST_COMPARED = 200, 200_000


@lru_cache(maxsize=1024)
def _by_name(name: str) -> Use:
    words = re.findall(r"[^\W_]+", name) or ["unnamed"]
    if name in _TELLING or name in _TELLING_BESIDE_A_QUESTION:
        return "unused"
    if any(_ANSWER.fullmatch(word) for word in words):
        return "answer"
    return "label" if name in _SIDE_NOTES or _LABEL.fullmatch(words[-1].rstrip("0123456789") or words[0]) else "unused"


@dataclass(frozen=True)
class _Sighting:
    where: str
    found: Found
    values: dict[str, Any]


class Columns:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._ignored = set(map(column_name, source.ignore_columns))
        self._labels = set(map(column_name, source.named_columns))
        self.uses: dict[str, Use] = {}
        self._rows = 0
        self._filled, self._missing = Counter[str](), Counter[str]()  # telling columns; and not in the prompt
        self._first: dict[int, dict[str, int]] = {}  # by prompt: the unused values of its first row
        self._differing, self._in_prose = Counter[str](), Counter[str]()
        self._sightings: dict[str, _Sighting] = {}

    def see(self, values: dict[str, Any]) -> None:
        """Call for every row, also one that is filtered out or rejected."""
        for name in values if not values.keys() <= self.uses.keys() else ():
            if name not in self.uses and len(self.uses) < _MOST_COLUMNS:
                filtered_by = any(top_column(values, label) == name for label in self._labels)
                self.uses[name] = "ignored" if name in self._ignored else "label" if filtered_by else _by_name(name)

    def weigh(self, values: dict[str, Any], found: Found, prompt: int, where: str) -> None:
        """Call for a row that makes a prompt. `prompt` is a hash of that."""
        self._rows += 1
        values, unused = values | _beside_the_path(values, found.column), {}
        options = option_columns(tuple(values))[0] if found.column else ()
        for name, value in values.items():
            if name in found.used:
                self.uses[name] = "prompt"
            elif name in self._ignored or is_empty(value) or self._source.preset:
                continue
            elif name in options or self._is_telling(name, value, found):
                self._filled[name] += 1
                if name not in options and _in_prompt(structured(value), found):
                    self.uses[name] = "prompt"
                elif not _is_the_whole_row(name, value, found):
                    self._missing[name] += 1
                    self._sightings.setdefault(name, _Sighting(where, found, values))
            elif self.uses.get(name) == "unused":
                unused[name] = hash(repr(value))
        if unused and self._rows <= _MOST_COMPARED:
            for name, earlier in self._first.setdefault(prompt, unused).items():
                if unused.get(name, earlier) != earlier:
                    self._differing[name] += 1
                    self._in_prose[name] += is_wordy(values[name], 4)
                    self._sightings.setdefault(name, _Sighting(where, found, values))

    def require_accounted(self) -> None:
        if not (suspects := dict(self._suspects())):
            return
        first, source = self._sightings[next(iter(suspects))], self._source
        ignore = f"ignore_columns: {json.dumps([*source.ignore_columns, *suspects], ensure_ascii=False)}"
        if template := self._template(first, list(suspects)):
            instead = (
                " in place of its own"
                if source.template
                else " in place of `prompt_column`" * bool(source.prompt_column)
            )
            advice = (
                f"If so, give the source this line{instead}:\n  template: {json.dumps(template, ensure_ascii=False)}"
            )
        elif first.found.column or source.template:
            advice = "If so, write a `template` that prints the parts of it that the model should see."
        else:
            advice = "If so, put it into the conversation's messages."
        causes = "; ".join(f"`{name}` {why}" for name, why in suspects.items())
        raise FatalError(
            f"Source {source.label}: the prompt seems to lack a column. {causes} ({first.where}).\n{advice}\n"
            f"If not, add this line to the source:\n  {ignore}"
        )

    def _is_telling(self, path: str, value: Any, found: Found) -> bool:
        """A template says what the prompt is, so then only rows that collide speak against it."""
        name, source = path.rpartition(".")[2], self._source
        if found.shape == "template" or (name.startswith("system") and source.system != "keep"):
            return False
        if source.names_its_prompt and name in PROMPT_COLUMNS and name != "input":
            return False  # the recipe has chosen among these
        if name in OPTION_LISTS:  # a request's `options` are settings, and a response's `choices` are answers
            is_list = isinstance(structured(value), list) and "finish_reason" not in str(value)
            return is_list or bool(lettered(value)) or (isinstance(value, dict) and "text" in value)
        alone = found.column is not None and (name in _TELLING_BESIDE_A_QUESTION or _TELLING_ENDING.fullmatch(name))
        return name == _TOOL_SETS or (
            (name in _TELLING or bool(alone)) and is_wordy(value, 2 - (name in PROMPT_COLUMNS[:3]))
        )

    def _suspects(self) -> Iterator[tuple[str, str]]:
        rows, prompts = min(self._rows, _MOST_COMPARED), len(self._first)
        for name, sighting in self._sightings.items():
            if self._missing[name] > self._filled[name] / 2:
                yield name, f"has a telling name, and {self._missing[name]:,} prompts lack its text"
            elif count := self._differing[name]:
                texts = texts_in(sighting.values[name])
                is_text = not all(re.fullmatch(r"[\W\d]*|true|false|[^\s\d]*\d\S*", text, re.I) for text in texts)
                by_prose = self._in_prose[name] >= max(1, rows / 100)
                if by_prose or (count >= max(3, 0.8 * (rows - 1)) and (is_text or prompts == 1)):
                    yield name, f"is all that sets {count:,} rows apart from an earlier one with the same prompt"

    def _template(self, first: _Sighting, suspects: list[str]) -> str | None:
        """The present prompt with these columns in it, if a template can make that."""
        found, own = first.found, self._source.template
        if not (question := own or (found.column and slot_for(found.column, ""))):
            return None
        values = first.values | {name: self._sightings[name].values[name] for name in suspects}
        present = set() if own else found.used - _ADDED_TO_ANY_TEMPLATE - {top_column(values, str(found.column))}
        names = [name for name in values if name in suspects or name in present]
        options = option_columns(tuple(values))[0]
        slots = {name: slot_for(name, values[name]) for name in names if name not in options}
        before = [
            slots.pop(name) for name in list(slots) if name in _BEFORE_THE_QUESTION or _TELLING_ENDING.fullmatch(name)
        ]
        parts = [
            *before,
            question,
            *slots.values(),
            *([slot_for_options(options)] if set(options) & set(names) else []),
        ]
        return None if None in parts else "\n\n".join(map(str, parts))


def _beside_the_path(values: dict[str, Any], column: str | None) -> dict[str, Any]:
    """The other fields of the object that holds the prompt, which count as columns."""
    parent = column.rpartition(".")[0] if column and column not in values else ""
    fields = structured(at_path(values, parent)) if parent else None
    paths = (
        {f"{parent}.{column_name(str(key))}": item for key, item in fields.items()} if isinstance(fields, dict) else {}
    )
    return {path: item for path, item in paths.items() if path != column}


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


def _in_prompt(value: Any, found: Found) -> bool:
    said = "".join(_squeezed(message.content) for message in found.messages if message.role != "assistant")
    return all(_squeezed(text) in said for text in texts_in(value))


def _is_the_whole_row(name: str, value: Any, found: Found) -> bool:
    """Alpaca's `text` is the prompt and its answer, templated."""
    question = _squeezed(found.question or "")
    return name == "text" and len(question) >= 8 and question in _squeezed(str(value))
