"""Find the conversation in a row. A shape is a function that gives its messages, or None if the row is not of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tracemill.errors import UsageError, suggestion
from tracemill.model.messages import Message
from tracemill.recipe import Source
from tracemill.sources.cells import Cells, at_path, is_empty, structured, top_column
from tracemill.sources.rows import BadRow, NotAPrompt, Unreadable, column_name
from tracemill.sources.shapes import inline_tools, requests
from tracemill.sources.shapes.companions import earlier_turns, lettered, with_companions
from tracemill.sources.shapes.found import Found
from tracemill.sources.shapes.media import refuse_media_columns, refuse_media_tags
from tracemill.sources.shapes.messages import ROLES, read_messages, read_system, reply_of
from tracemill.sources.shapes.request_fields import refuse_other_calls, refuse_raw_completion
from tracemill.sources.shapes.sglang_log import is_log_line, read_log_line
from tracemill.sources.shapes.templating import RowTemplate
from tracemill.sources.shapes.tools import read_tools
from tracemill.sources.shapes.transcripts import form_of, read_transcript, turns_to_complete

ROW_IDS = ("id", "custom_id", "uuid", "prompt_id", "instance_id")
_ID_COLUMNS = (*ROW_IDS, "question_id", "task_id", "uid", "recordid", "requestid", "rid")
_CONVERSATIONS = {
    **dict.fromkeys(("messages", "contents"), "messages"),
    **dict.fromkeys(("conversations", "conversation"), "sharegpt"),
    "trajectory": "trajectory",
}
_USUAL_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input", "text")
PROMPT_COLUMNS = (
    *_USUAL_PROMPTS,
    *("problem_statement", "problem_text", "problem_description", "question_text", "question_content"),
    *("user_prompt", "user_message", "user_input", "user_query", "prompt_text", "input_text", "task_description"),
)
_PROMPTS_OF_A_REQUEST = ("messages", "contents", "input", "prompt", "inputtext")
_PREFERRED = ("chosen_messages", "chosen")
_SPEAKERS = ROLES | {"customer": "user", "agent": "assistant"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*(?:\{\s*["']messages["']\s*:\s*)?\[\s*\{\s*["'](?:role|from|content)["']\s*:""")


@dataclass(frozen=True)
class _Hints:
    """What the recipe says about where a row's prompt is."""

    column: str | None
    named: bool  # the recipe names the shape, so that is tried on more columns
    alone: bool  # the column is the whole prompt

    def column_among(self, cells: Cells, *usual: str) -> str | None:
        """The column that a shape is to read: the recipe's, or else the first of its `usual` ones that is filled."""
        if self.column:
            return None if is_empty(at_path(cells.values, self.column)) else self.column
        if self.named:
            return cells.first(*usual, *_CONVERSATIONS, *PROMPT_COLUMNS)
        return cells.first(*usual)


def _request(cells: Cells, hints: _Hints) -> Found | None:
    """A call to a model's API in one column, as batch files and logs have it."""
    if not hints.column and is_log_line(cells.values):
        return read_log_line(cells)
    holder = _request_column(cells, hints)
    body = structured(at_path(cells.values, holder)) if holder else None
    if holder is None or not isinstance(body, dict):
        return None
    filled = {column_name(str(name)): value for name, value in body.items() if not is_empty(value)}
    if filled.keys().isdisjoint(_PROMPTS_OF_A_REQUEST):
        return None
    refuse_other_calls(cells)
    cells.open(holder)
    # In the Responses API, `conversation` and `prompt` may name what the provider has stored.
    names = [name for name in (*_CONVERSATIONS, *PROMPT_COLUMNS, "inputtext") if name in filled]
    name = min(names, key=lambda name: name == "conversation" or (name == "prompt" and isinstance(filled[name], dict)))
    path = f"{holder}.{name}"
    shape = "openai-batch" if holder == "body" else "request"
    if name in _CONVERSATIONS and not (name == "contents" and isinstance(filled[name], str)):
        return Found(shape, read_messages(cells.take(path), path), holder=holder)
    if name in ("prompt", "inputtext") and isinstance(filled[name], str) and (turns := turns_to_complete(filled[name])):
        cells.take(path)
        return Found(shape, turns, holder=holder)
    found = _question(cells, _Hints(path, named=False, alone=True))
    if found and found.question is not None and name == "prompt":
        refuse_raw_completion(cells)
    return found and replace(found, shape=shape, holder=holder)


def _request_column(cells: Cells, hints: _Hints) -> str | None:
    if hints.column:
        value = at_path(cells.values, hints.column)
        return hints.column if hints.named or isinstance(value, dict) or requests.holds_a_call(value) else None
    if name := cells.first(*requests.REQUESTS):
        return name
    prompt = cells.first(*_CONVERSATIONS, *_USUAL_PROMPTS)
    if prompt is None:
        return cells.first(*requests.MAYBE_REQUESTS)
    if prompt == "input" and requests.is_bedrock_log(cells):
        return requests.BEDROCK_LOG
    return prompt if requests.holds_a_call(cells.values[prompt]) else None


def _glaive(cells: Cells, hints: _Hints) -> Found | None:
    chat = None if hints.column else cells.values.get("chat")
    if not isinstance(chat, str) or "USER:" not in chat:
        return None
    return Found("glaive", *inline_tools.glaive(read_system(cells.take("system") or ""), cells.take("chat")))


def _conversation(cells: Cells, hints: _Hints) -> Found | None:
    # Columnar files give every row all the columns, so look past a conversation that this row lacks.
    name = hints.column or next((name for name in _CONVERSATIONS if cells.values.get(name) is not None), None)
    if name is None:
        return None
    value = at_path(cells.values, name)
    if is_empty(value) and value != []:
        return None
    if name not in _CONVERSATIONS and not hints.named:
        return None
    is_geminis = isinstance(value, list) or (isinstance(value, dict) and "parts" in value)
    if name == "contents" and not is_geminis:
        return None
    return Found(_CONVERSATIONS.get(name, "messages"), read_messages(cells.take(name), name))


def _turns(cells: Cells, hints: _Hints) -> Found | None:
    """MT-bench's list of the user's turns."""
    name = hints.column_among(cells, "turns")
    items = structured(at_path(cells.values, name)) if name and (hints.named or name == "turns") else None
    if name is None or not isinstance(items, list):
        return None
    cells.take(name)
    if all(isinstance(item, str) for item in items):
        return Found("turns", _with_gaps([[Message("user", text)] for text in items]))
    return Found("messages", read_messages(items, name))


def _alternating(cells: Cells, hints: _Hints) -> Found | None:
    """Texts of the user and the assistant by turns. Only the recipe can tell them from the user's alone."""
    name = hints.column_among(cells, "data") if hints.named else None
    items = structured(cells.take(name)) if name else None
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return None
    return Found("alternating", [reply_of(text) if n % 2 else Message("user", text) for n, text in enumerate(items)])


def _transcript(cells: Cells, hints: _Hints) -> Found | None:
    name = hints.column_among(cells, *PROMPT_COLUMNS, *_PREFERRED) if hints.named else None
    text = cells.take(name) if name else None
    form = form_of(text, anywhere=True) if isinstance(text, str) else None
    return Found("transcript", read_transcript(str(text), form)) if form else None


def _text(cells: Cells, hints: _Hints) -> Found | None:
    """The prompt as it stands, whatever it looks like."""
    return _question(cells, hints, literal=True) if hints.named else None


def _question(cells: Cells, hints: _Hints, literal: bool = False) -> Found | None:
    name = hints.column or next((name for name in PROMPT_COLUMNS if name in cells.values), None)
    if name is None or top_column(cells.values, name) not in cells.values:
        return None
    if not hints.column and not hints.named and _is_a_preference(cells, name):
        return None
    value = cells.take(name)
    if isinstance(value, dict) and isinstance(value.get("stem"), str) and (options := lettered(value.get("choices"))):
        value = f"{value['stem']}\n\n{options}"  # as ARC and CommonsenseQA were first published
    if value is None or value != value:  # NaN
        raise BadRow(f"`{name}` is empty")
    if isinstance(value, list) and value and all(isinstance(turn, list) for turn in value):
        return Found("bfcl", _with_gaps([read_messages(turn, name) for turn in value]))
    if isinstance(value, list):
        return Found("messages", read_messages(value, name))
    if not isinstance(value, str):
        raise BadRow(
            f"`{name}` is {type(value).__name__}, not text. `prompt_column: {name}.KEY` reaches inside an object"
        )
    if not literal and (found := _conversation_in_text(value, name)):
        return found
    if name == "text" or hints.column:
        _refuse_lone_message(cells)
    text = value if hints.alone or not value.strip() else with_companions(value, name, cells)
    shape = "alpaca" if name == "instruction" and not hints.column else name
    return Found(shape, [*earlier_turns(cells, value), Message("user", text)], column=name, question=value)


def _is_a_preference(cells: Cells, name: str) -> bool:
    """Whether `chosen` has the prompt, and not the column `name`, where some sets repeat only the last question."""
    chosen = cells.values.get("chosen")
    if not isinstance(chosen, list):
        return False
    if name not in _USUAL_PROMPTS:
        return True
    asked = [turn for turn in chosen if isinstance(turn, dict) and turn.get("role") in ("system", "user")]
    return isinstance(cells.values[name], str) and len(asked) > 1


def _preference(cells: Cells, hints: _Hints) -> Found | None:
    """With no prompt column, the preferred conversation holds the prompt."""
    if hints.column or (name := cells.first(*_PREFERRED)) is None:
        return None
    value = cells.take(name)
    found = _conversation_in_text(value, name) if isinstance(value, str) else Found("", read_messages(value, name))
    return found and replace(found, shape="preference")


SHAPES: dict[str, Callable[[Cells, _Hints], Found | None]] = {
    "request": _request,
    "glaive": _glaive,
    "messages": _conversation,  # before the question, since a set that has both repeats its first turn there
    "turns": _turns,
    "question": _question,
    "preference": _preference,
    "alternating": _alternating,
    "transcript": _transcript,
    "text": _text,
}
# What `check` shows for some of them.
_ALSO_CALLED = {
    **dict.fromkeys(("openai-batch", "sglang-log"), "request"),
    **dict.fromkeys(("sharegpt", "trajectory", "hermes"), "messages"),
    **dict.fromkeys(("alpaca", "bfcl", "prompt", "problem", "query", "input"), "question"),
    **dict.fromkeys(PROMPT_COLUMNS[len(_USUAL_PROMPTS) :], "question"),
}


def _with_gaps(turns: list[list[Message]]) -> list[Message]:
    """Turns of the user, each followed by an empty reply that the model will write."""
    return [message for turn in turns for message in (*turn, Message("assistant", ""))]


def _conversation_in_text(text: str, name: str) -> Found | None:
    """A whole conversation in a column of text."""
    if _MESSAGES_AS_TEXT.match(text):
        value = structured(text)
        if isinstance(value, str):
            raise BadRow(f"`{name}` holds messages as text that can't be read. If it is a prompt, set `shape: text`")
        if isinstance(value, dict) and len(value) > 1:
            raise BadRow(f"`{name}` holds a request as text. Set `shape: request`, or `shape: text` if it is a prompt")
        return Found("messages", read_messages(value["messages"] if isinstance(value, dict) else value, name))
    if (form := form_of(text, anywhere=name in ("text", *_PREFERRED))) is None:
        return None
    if not form.certain:
        raise BadRow(
            f"`{name}` is already templated, with turns of a user and an assistant. Set `shape: transcript` to read "
            "them as turns, or `shape: text` if all of it is the prompt"
        )
    return Found("transcript", read_transcript(text, form))


def _refuse_lone_message(cells: Cells) -> None:
    """Files with one message a row, as OpenAssistant's."""
    column = cells.first("role", "from", "speaker", "sender")
    role = _SPEAKERS.get(str(cells.values[column]).lower()) if column else None
    if role is None:
        return
    if "parent_id" in cells.values:
        if role != "user" or not is_empty(cells.values["parent_id"]):
            raise NotAPrompt("reply")
    elif role != "user" and cells.used <= {"text", "content", "message", "value"}:
        raise Unreadable(
            f"it has one message a row, and this one is the {role}'s. Gather each conversation into a `messages` "
            "list; or, if each of the user's rows stands by itself, set "
            f"`where: {{{column}: [user, human, prompter, customer]}}`"
        )


def _find(cells: Cells, hints: _Hints, shapes: dict[str, Callable[[Cells, _Hints], Found | None]]) -> Found:
    holder = ""
    if hints.column and hints.column not in cells.values:
        parent = hints.column.rpartition(".")[0]
        if parent and cells.open(parent):
            holder = parent
    for shape in shapes.values():
        if found := shape(cells, hints):
            return replace(found, holder=holder) if holder and not found.holder else found
    empty = [name for name in _CONVERSATIONS if name in cells.values and cells.values[name] is None]
    if empty and not hints.column:
        raise BadRow(f"`{empty[0]}` is empty")
    columns = ", ".join(name[:30] for name in list(cells.values)[:12])
    request = None if hints.column else cells.first(*requests.REQUESTS)
    if request and isinstance(cells.values[request], dict):
        fields = ", ".join(str(name)[:30] for name in list(cells.values[request])[:12])
        raise BadRow(f"`{request}` has no prompt among ({fields}); `prompt_column: {request}.KEY` reaches inside it")
    if hints.named:
        raise BadRow(f"it is not of the shape {next(iter(shapes))}; it has ({columns})")
    wanted = f"no column {hints.column}" if hints.column else "no prompt column"
    raise BadRow(f"{wanted} among ({columns}); set the source's `prompt_column`")


def _with_inline_tools(found: Found, cells: Cells) -> Found:
    messages = found.messages
    tools = found.tools
    shape = found.shape
    if not tools and not found.call.is_request and (name := _lone_function(cells)):
        tools = read_tools(cells.take(name))
    if inline_tools.embeds_tools(messages):
        messages, tools = inline_tools.without_tool_block(messages, tools)
        shape = shape if found.holder else "hermes"
    messages = inline_tools.with_native_calls(messages, bool(tools))
    return replace(found, shape=shape, messages=messages, tools=tools)


def _lone_function(cells: Cells) -> str | None:
    """BFCL's name for the tools. Elsewhere such a column holds source code, or a label."""
    return "function" if isinstance(structured(cells.values.get("function")), list | dict) else None


class Shapes:
    """Finds the conversation in each row of one source."""

    def __init__(self, source: Source, text_only: bool = False) -> None:
        """`text_only`: a row's text is wanted even where the row has media."""
        name = source.shape and _ALSO_CALLED.get(source.shape, source.shape)
        if name and name not in SHAPES:
            raise UsageError(f"Source {source.label}: there is no shape {name!r}. {suggestion(name, SHAPES)}")
        self._shapes = {name: SHAPES[name]} if name else SHAPES
        column = column_name(source.prompt_column) if source.prompt_column else None
        self._hints = _Hints(column, named=bool(name), alone=source.names_its_prompt)
        self._ids = (column_name(source.id_column),) if source.id_column else _ID_COLUMNS
        self._ignored = frozenset(map(column_name, source.ignore_columns))
        self._text_only = text_only
        self._rewrites_turns = source.turns in ("all", "first")
        self._template = RowTemplate(source.template, source.label) if source.template else None

    def is_header(self, names: list[str]) -> bool:
        if self._template:
            return any(name in names for name in self._template.columns)
        if column := self._hints.column:
            return top_column(dict.fromkeys(names), column) in names
        if any(name in names for name in (*requests.REQUESTS, "request", "custom_id")):
            return True
        return any(name in names for name in (*_CONVERSATIONS, *PROMPT_COLUMNS, "chat", "turns", *_PREFERRED))

    def has_a_prompt(self, values: dict[str, Any]) -> bool:
        """Whether a row has a column in which a prompt may be. A batch's results have only their ids."""
        return self.is_header([name for name, value in values.items() if name != "custom_id" and not is_empty(value)])

    def row_id(self, values: dict[str, Any]) -> str | None:
        ids = (values.get(name) if name.isidentifier() else at_path(values, name) for name in self._ids)
        found = next((id_ for id_ in ids if id_ not in (None, "")), None)
        if isinstance(found, float) and found.is_integer():
            found = int(found)
        return None if found is None else str(found)

    def read(self, values: dict[str, Any]) -> Found:
        cells = Cells(values, self._ignored)
        if self._template:
            text = self._template.render(cells)
            if "text" in cells.used:
                _refuse_lone_message(cells)
            asked = [*earlier_turns(cells, text), Message("user", text)]
            found = Found("template", asked)
        else:
            found = _find(cells, self._hints, self._shapes)
        if found.shape != "glaive":
            found = requests.with_fields(
                found, cells, is_strict=not self._text_only, rewrites_turns=self._rewrites_turns
            )
            found = _with_inline_tools(found, cells)
        if not self._text_only:
            if self._shapes.keys() != {"text"}:
                refuse_media_tags(found.messages)
            refuse_media_columns(cells)
        return replace(found, cells=cells)
