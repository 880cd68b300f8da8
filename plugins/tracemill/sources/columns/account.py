"""Account for each column of a source, and stop where the evidence says that an unused one belongs to the prompt."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from tracemill.errors import FatalError
from tracemill.recipe import Source
from tracemill.sources.cells import at_path, is_empty, is_wordy, structured, texts_in, top_column
from tracemill.sources.columns.advice import PASSAGE_ENDING, Missing, advice
from tracemill.sources.columns.evidence import Labels, holds_tools, system_prompt_in
from tracemill.sources.rows import column_name
from tracemill.sources.shapes.companions import OPTION_LISTS, PASSAGES, lettered, option_columns
from tracemill.sources.shapes.detect import PROMPT_COLUMNS
from tracemill.sources.shapes.found import Found
from tracemill.wording import counted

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
# A name is telling if it says that its column belongs to the prompt. These do so beside any prompt.
_TELLING = {
    *(*PASSAGES, "contexts", "passages", "documents", "table", "history", "instances", "starter_code"),
    *("system", "system_prompt", "follow_ups", "chat_history"),
}
# These do so only beside a question that stands by itself. A conversation may simply repeat them.
_TELLING_BESIDE_A_QUESTION = {
    *(*PROMPT_COLUMNS, "instructions", "definition", "inputs", "content", "body", "turns"),
    *("sentence", "sentence1", "premise", "hypothesis", "dialogue", "background", "schema"),
}
_TOOL_SETS = "involved_classes"  # BFCL's names for tools whose schemas are in other files
_MOST_COLUMNS = 200
_MOST_COMPARED = 200_000
_MOST_LOOKED_INTO = 1000  # values of each column
_FEW_LABELS = 10
_SOME_LABELS = 50


@lru_cache(maxsize=1024)
def _use_by_name(name: str) -> Use:
    words = re.findall(r"[^\W_]+", name) or ["unnamed"]
    if name in _TELLING or name in _TELLING_BESIDE_A_QUESTION:
        return "unused"
    if any(_ANSWER.fullmatch(word) for word in words):
        return "answer"
    last_word = words[-1].rstrip("0123456789") or words[0]
    return "label" if name in _SIDE_NOTES or _LABEL.fullmatch(last_word) else "unused"


@dataclass(frozen=True)
class _Sighting:
    """The first row in which a column looked suspect."""

    where: str
    found: Found

    @property
    def values(self) -> dict[str, Any]:
        return self.found.cells.values


class Columns:
    """What each column of a source is used for, and the evidence that an unused one belongs to the prompt."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ignored = set(map(column_name, source.ignore_columns))
        self._labels = set(map(column_name, source.named_columns))
        self._ignored_paths = [name for name in self._ignored if "." in name]
        self._uses: dict[str, Use] = {}
        self._opened: set[str] = set()
        self._rows = 0
        self._first: dict[int, dict[str, int]] = {}  # by prompt: hashes of the unused values in its first row
        self._sightings: dict[str, _Sighting] = {}
        self._labels_in = defaultdict[str, Labels](Labels)
        self._with_tools: set[str] = set()
        # By column, the number of rows in which it:
        self._filled = Counter[str]()  # has a telling name and a value
        self._missing = Counter[str]()  # has such a value, and the prompt lacks it
        self._differing = Counter[str]()  # differs from the first row with the same prompt
        self._differing_in_prose = Counter[str]()  # does so with running text
        self._looked_into = Counter[str]()  # was searched for tools and a system prompt
        self._like_a_system = Counter[str]()  # reads like a system prompt

    @property
    def uses(self) -> dict[str, Use]:
        """Each column's use. An object whose fields are accounted for is not listed itself."""
        return {name: use for name, use in self._uses.items() if name not in self._opened or use == "prompt"}

    def see(self, values: dict[str, Any]) -> None:
        """Call for every row, also one that is filtered out or rejected."""
        for name in values:
            self._enter(name, name, values)
        for path in self._ignored_paths:
            if path not in self._uses and at_path(values, path) is not None:
                self._uses[path] = "ignored"

    def _enter(self, path: str, name: str, values: dict[str, Any]) -> None:
        """Give a new column the use that the recipe or its name suggests."""
        if path in self._uses or len(self._uses) >= _MOST_COLUMNS:
            return
        if path in self._ignored:
            self._uses[path] = "ignored"
        elif any(top_column(values, label) == path for label in self._labels):
            self._uses[path] = "label"
        else:
            self._uses[path] = _use_by_name(name)

    def weigh(self, found: Found, prompt: int, where: str) -> None:
        """Call for a row that makes a prompt. `prompt` is a hash of that."""
        self._rows += 1
        cells = found.cells
        unused = {}
        values = cells.values
        self._opened |= cells.opened
        options = option_columns(tuple(values)).names if found.column else ()
        for name, value in values.items():
            if name in cells.used:
                self._uses[name] = "prompt"
                continue
            if name in cells.opened or is_empty(value) or self._source.preset:
                continue
            if cells.opened:
                self._enter(name, cells.own_name(name), values)
            if name in found.call.settings:
                self._uses[name] = "label"
            elif name in options or self._is_telling(name, value, found):
                self._filled[name] += 1
                if name not in options and _in_prompt(structured(value), found):
                    self._uses[name] = "prompt"
                elif not _is_the_whole_row(name, value, found):
                    self._missing[name] += 1
                    self._sightings.setdefault(name, _Sighting(where, found))
            elif (use := self._uses.get(name)) in ("unused", "label"):
                if self._looked_into[name] < _MOST_LOOKED_INTO:
                    self._look_into(name, value, _Sighting(where, found))
                if use == "unused":
                    unused[name] = hash(repr(value))
        if unused and self._rows <= _MOST_COMPARED:
            self._compare(unused, prompt, where, found)

    def _compare(self, unused: dict[str, int], prompt: int, where: str, found: Found) -> None:
        """Hold the hashes of a row's unused values against those of the first row with the same prompt."""
        values = found.cells.values
        for name in unused:
            self._labels_in[name].add(values[name])
        for name, earlier in self._first.setdefault(prompt, unused).items():
            if name in unused and unused[name] != earlier:
                self._differing[name] += 1
                if is_wordy(values[name], 4):
                    self._differing_in_prose[name] += 1
                self._sightings.setdefault(name, _Sighting(where, found))

    def _look_into(self, name: str, value: Any, sighting: _Sighting) -> None:
        self._looked_into[name] += 1
        found = sighting.found
        source = self._source
        if not found.tools and holds_tools(value):
            self._with_tools.add(name)
            self._sightings.setdefault(name, sighting)
        elif source.system == "keep" and not source.template and name not in self._labels:
            is_passed_over = source.names_its_prompt and name in PROMPT_COLUMNS
            text = None if is_passed_over else system_prompt_in(name.rpartition(".")[2], value)
            if text and not _in_prompt(text, found) and not _holds_the_prompt(text, found):
                self._like_a_system[name] += 1
                self._sightings.setdefault(name, sighting)

    def require_accounted(self) -> None:
        """Stop the run if the prompts seem to lack a column."""
        if not (suspects := dict(self._suspects())):
            return
        source = self._source
        where = self._sightings[next(iter(suspects))].where
        ignore = f"ignore_columns: {json.dumps([*source.ignore_columns, *suspects], ensure_ascii=False)}"
        causes = "; ".join(f"`{name}` {why}" for name, why in suspects.items())
        raise FatalError(
            f"Source {source.label}: the prompt seems to lack a column. {causes} ({where}).\n"
            f"{self._advice(list(suspects))}\nIf not, add this line to the source:\n  {ignore}"
        )

    def _advice(self, suspects: list[str]) -> str:
        if self._with_tools:
            return "If so, put the tools in a column named `tools`."
        first = self._sightings[suspects[0]]
        systems = {name for name in suspects if self._is_a_system_prompt(name)}
        if systems and not first.found.column:
            return "If so, put the system prompt in a column named `system`, or set `system: {replace: TEXT}`."
        elsewhere = {name: self._sightings[name].values[name] for name in suspects if is_empty(first.values.get(name))}
        missing = Missing(
            found=first.found,
            values=first.values | elsewhere,
            columns=suspects,
            telling={name for name in suspects if self._missing[name]} | systems,
            systems=systems,
            answers=[
                value
                for name, value in first.values.items()
                if self._uses.get(name) == "answer" and name not in suspects
            ],
        )
        return advice(self._source, missing)

    def _is_telling(self, path: str, value: Any, found: Found) -> bool:
        """Whether a column's name says that its value belongs to this prompt. Beside a `template`, none does."""
        name = path.rpartition(".")[2]
        source = self._source
        if found.shape == "template" or (name.startswith("system") and source.system != "keep"):
            return False
        if source.names_its_prompt and name in PROMPT_COLUMNS and name != "input":
            return False  # the recipe has chosen among these
        if name in OPTION_LISTS:  # a request's `options` are settings, and a response's `choices` are answers
            is_list = isinstance(structured(value), list) and "finish_reason" not in str(value)
            return is_list or bool(lettered(value)) or (isinstance(value, dict) and "text" in value)
        # A request is the whole prompt, whatever the row has beside it.
        is_question = found.column is not None and not found.call.is_request
        goes_with_a_question = name in _TELLING_BESIDE_A_QUESTION or PASSAGE_ENDING.fullmatch(name)
        if name in _TELLING or (is_question and goes_with_a_question):
            return is_wordy(value, words=1 if name in ("prompt", "instruction", "question") else 2)
        return name == _TOOL_SETS

    def _suspects(self) -> Iterator[tuple[str, str]]:
        """Each column that seems to belong to the prompt, with the reason."""
        rows = min(self._rows, _MOST_COMPARED)
        prompts = len(self._first)
        for name, sighting in self._sightings.items():
            if self._missing[name] > self._filled[name] / 2:
                yield (
                    name,
                    f"has a telling name, and {counted(self._missing[name], 'prompt lacks', 'prompts lack')} its text",
                )
            elif name in self._with_tools:
                yield name, "holds tools, which the model would not be offered"
            elif self._is_a_system_prompt(name):
                yield name, "reads like a system prompt"
            elif (count := self._differing[name]) and not self._holds_labels(name, rows, prompts):
                texts = texts_in(sighting.values[name])
                is_text = not all(re.fullmatch(r"[\W\d]*|true|false|[^\s\d]*\d\S*", text, re.I) for text in texts)
                by_prose = self._differing_in_prose[name] >= max(1, rows / 100)
                if by_prose or (count >= max(3, 0.8 * (rows - 1)) and (is_text or prompts == 1)):
                    yield (
                        name,
                        f"is all that sets {counted(count, 'row')} apart from an earlier one with the same prompt",
                    )

    def _is_a_system_prompt(self, name: str) -> bool:
        return self._like_a_system[name] > self._looked_into[name] / 2

    def _holds_labels(self, name: str, rows: int, prompts: int) -> bool:
        """Whether a column's values are mere labels. Many values under a few prompts are those prompts' material."""
        if prompts >= rows / 2:
            return self._labels_in[name].recur()
        return prompts > 1 and self._labels_in[name].recur(min(max(prompts, _FEW_LABELS), _SOME_LABELS))


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


def _in_prompt(value: Any, found: Found) -> bool:
    said = "".join(_squeezed(message.content) for message in found.messages if message.role != "assistant")
    return all(_squeezed(text) in said for text in texts_in(value))


def _holds_the_prompt(text: str, found: Found) -> bool:
    """Some sets keep the text that they once sent: their own instruction, with the question in it."""
    asked = _squeezed(next(message.content for message in found.messages if message.role == "user"))
    return len(asked) >= 8 and asked in _squeezed(text)


def _is_the_whole_row(name: str, value: Any, found: Found) -> bool:
    """Alpaca's `text` is the prompt and its answer, templated."""
    question = _squeezed(found.question or "")
    return name == "text" and len(question) >= 8 and question in _squeezed(str(value))
