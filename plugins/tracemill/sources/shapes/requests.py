"""What stands beside a row's messages: a system prompt, tools, and the other fields of a call to a model's API."""

import re
from typing import Any

from msgspec.structs import replace

from tracemill.model.messages import Message
from tracemill.sources.cells import Cells, at_path, is_empty, structured
from tracemill.sources.rows import BadRow, column_name, plain_name
from tracemill.sources.shapes import request_fields
from tracemill.sources.shapes.found import Found
from tracemill.sources.shapes.media import refuse_media_columns
from tracemill.sources.shapes.messages import Prefill, read_system
from tracemill.sources.shapes.request_fields import OF_A_CALL, SAMPLING, SYSTEMS, SYSTEMS_OF_A_REQUEST, TOOLS, Field
from tracemill.sources.shapes.tools import read_tools

# Where batch files and logs keep the request. The second kind counts only in a row with no prompt of its own.
REQUESTS = ("body", "responses_create_params", "modelinput", "model_input", "proxy_server_request")
MAYBE_REQUESTS = ("params", "request", "request_body", "requestbody", "payload", "kwargs")
BEDROCK_LOG = "input.inputbodyjson"
_HOLDERS = {*REQUESTS, *MAYBE_REQUESTS, BEDROCK_LOG}
_SURELY_OF_A_REQUEST = {"anthropicversion", "calltype"}
_BESIDE_ANY_PROMPT = {*SYSTEMS, *TOOLS}
_MODELS = {"model", "modelid"}
_LIKELY_OF_A_REQUEST = {*_MODELS, *OF_A_CALL, *SAMPLING, "customid", "instructions"}
_CALL_AS_TEXT = re.compile(r"""["'](?:messages|contents|model)["']\s*:""")
_NO_CHAT_MODEL = re.compile(r"embed|\b(?:cohere|amazon)\.(?:rerank|titan-image|nova-canvas)|\bstability\.", re.I)
_CUT_BY_LITELLM = re.compile(r"\Aredacted-by-litellm\Z|\.\.\. \(litellm_truncated skipped \d+ chars")
_PREFILL = (
    "it ends in a prefill, a turn of the assistant that is to be continued, and the model writes each reply whole. "
    "If that turn is the reply, or can be dropped, set `turns: all`"
)


def holds_a_call(value: Any) -> bool:
    """Whether a prompt's column has a whole call in it. A prompt may itself be JSON, so only clear signs count."""
    if isinstance(value, str) and not (value.lstrip().startswith("{") and _CALL_AS_TEXT.search(value)):
        return False
    body = structured(value)
    if not isinstance(body, dict):
        return False
    if isinstance(body.get("model"), str) and (body.get("input") or body.get("prompt")):
        return True
    turns = body.get("messages") or body.get("contents")
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, dict) and not {"role", "from", "parts"}.isdisjoint(first)


def with_fields(found: Found, cells: Cells, *, is_strict: bool, rewrites_turns: bool) -> Found:
    """Honour the fields of the object that holds the prompt, or reject the row.

    `is_strict`: the row is to be replied to. Of a benchmark's row only the text matters.
    `rewrites_turns`: the recipe says that no turn of the source's assistant is used.
    """
    holder = found.holder
    names = request_fields.known_names(tuple(cells.values), holder)
    if is_strict and not rewrites_turns and found.messages and isinstance(found.messages[-1], Prefill):
        raise BadRow(_PREFILL)
    if is_strict and "calltype" in names:
        request_fields.refuse_other_calls(cells)
        request_fields.refuse_raw_completion(cells)
    if is_strict and ("model" in names or holder == BEDROCK_LOG):
        _refuse_other_models(found, cells)
    is_sure = found.call.is_request or holder in _HOLDERS or not names.isdisjoint(_SURELY_OF_A_REQUEST)
    is_request = is_sure or _seems_a_request(found, cells, names)
    is_call = is_request or not names.isdisjoint(OF_A_CALL)
    if not is_call and not holder and names.isdisjoint(_BESIDE_ANY_PROMPT):
        return found
    fields = request_fields.fields_of(cells, holder, is_request)
    found = _with_system_and_tools(found, cells, fields, is_request)
    if holder and not is_request:
        rows_own = request_fields.fields_of(cells, holder="", is_request=False)
        found = _with_system_and_tools(found, cells, rows_own, is_request=False)
    if not is_call or not is_strict:
        return found
    harmless = request_fields.refuse_what_is_not_honoured(fields, cells, is_request, has_tools=bool(found.tools))
    _refuse_prefill(found, cells, fields, is_request=is_sure and not rewrites_turns)
    if is_request:
        found = _with_documents(found, cells, fields)
        _refuse_attached_media(cells, fields)
        _refuse_cut_text(found)
    unused = [field for field in fields if field.path not in cells.used and not is_empty(cells.values[field.path])]
    arguments = tuple(filter(None, (request_fields.argument_in(each, cells.values[each.path]) for each in unused)))
    sampling = tuple(field.path for field in unused if field.name in SAMPLING)
    flags = [field.path for field in unused if "." in field.path and isinstance(cells.values[field.path], int | float)]
    # Beside a call, LiteLLM logs dozens of fields on what became of it.
    notes = [path for path in cells.values if "." not in path] if "call_type" in cells.values else []
    settings = (
        *harmless,
        *sampling,
        *flags,
        *notes,
        *(argument.path for argument in arguments if argument.name is None),
    )
    call = replace(found.call, is_request=is_request, arguments=arguments, sampling=sampling, settings=settings)
    return replace(found, call=call)


def _seems_a_request(found: Found, cells: Cells, names: frozenset[str]) -> bool:
    """Whether a row asks for one reply. A stored conversation may name its model too, but it ends with the reply."""
    if names.isdisjoint(_LIKELY_OF_A_REQUEST) or not found.messages or found.messages[-1].role == "assistant":
        return False
    if found.shape == "template":
        return False
    taken = {path.rpartition(".")[2] for path in cells.used}
    if "instructions" in names and "input" in taken:
        return found.question is None or not names.isdisjoint(_MODELS)
    if found.question is not None:
        return bool(found.holder) and not names.isdisjoint(_MODELS)
    return names != {"instructions"} and not taken.isdisjoint(("messages", "contents", "input"))


def _refuse_other_models(found: Found, cells: Cells) -> None:
    prefix = f"{found.holder}." if found.holder else ""
    path = "modelid" if found.holder == BEDROCK_LOG else f"{prefix}model"
    model = cells.values.get(path)
    is_call = found.holder or ("input" in cells.used and found.shape != "template")
    if is_call and isinstance(model, str) and _NO_CHAT_MODEL.search(model):
        raise request_fields.refusal(path, "makes it a call for embeddings or the like, which asks for no reply")


def _refuse_cut_text(found: Found) -> None:
    if any("litellm" in message.content and _CUT_BY_LITELLM.search(message.content) for message in found.messages):
        raise BadRow("LiteLLM has redacted its text in the log, or has cut the middle out of it")


def _first(fields: list[Field], cells: Cells, names: tuple[str, ...]) -> str | None:
    """The path of the first of these fields that holds something."""
    filled = {field.name: field.path for field in reversed(fields) if not is_empty(cells.values[field.path])}
    return next((filled[name] for name in names if name in filled), None)


def _with_system_and_tools(found: Found, cells: Cells, fields: list[Field], is_request: bool) -> Found:
    messages = found.messages
    tools = found.tools
    if not tools and (path := _first(fields, cells, TOOLS)):
        tools = read_tools(cells.take(path))
    if path := _first(fields, cells, (*SYSTEMS, *SYSTEMS_OF_A_REQUEST) if is_request else SYSTEMS):
        own = [message.content.strip() for message in messages if message.role == "system"]
        # An API shows the model both. In a data set, the column is more likely another version of the turn.
        if is_request or not own:
            text = read_system(cells.take(path))
            if text.strip() not in own:
                messages = [Message("system", text), *messages]
    return replace(found, messages=messages, tools=tools)


def _refuse_prefill(found: Found, cells: Cells, fields: list[Field], is_request: bool) -> None:
    last = found.messages[-1] if found.messages else None
    if last is None or last.role != "assistant" or not last.content.strip():
        return
    flag = _first(fields, cells, ("continuefinalmessage",))
    if flag and str(cells.values[flag]).lower() == "true":
        raise request_fields.refusal(flag, "makes its last turn a prefill, and the model writes each reply whole")
    is_waived = any(plain_name(path).endswith("continuefinalmessage") for path in cells.ignored)
    if is_request and not is_waived:
        raise BadRow(_PREFILL)


def _refuse_attached_media(cells: Cells, fields: list[Field]) -> None:
    """Where an API has no part for a recording, clients pass it in `metadata`."""
    wider = Cells(cells.values, cells.ignored)
    if (path := _first(fields, cells, ("metadata",))) and wider.open(path):
        refuse_media_columns(wider)


def _with_documents(found: Found, cells: Cells, fields: list[Field]) -> Found:
    """A request's documents go before its question, as a passage does."""
    path = _first(fields, cells, ("documents",))
    asked = [at for at, message in enumerate(found.messages) if message.role == "user"]
    if path is None or not asked:
        return found
    documents = structured(cells.take(path))
    texts = [_document(each, path) for each in (documents if isinstance(documents, list) else [documents])]
    messages = list(found.messages)
    question = messages[asked[-1]]
    missing = [text for text in texts if text not in question.content]
    messages[asked[-1]] = replace(question, content="\n\n".join([*missing, question.content]))
    return replace(found, messages=messages)


def _document(document: Any, path: str) -> str:
    if isinstance(document, dict):
        document = document.get("data") or document  # Cohere's
    if isinstance(document, str):
        return document
    fields = {column_name(str(key)): value for key, value in document.items()} if isinstance(document, dict) else {}
    text = next(filter(None, map(fields.get, ("text", "content", "contents", "snippet"))), None)
    if not isinstance(text, str):
        raise request_fields.refusal(path, "has a document with no `text`")
    return f"{fields['title']}\n{text}" if fields.get("title") else text


def is_bedrock_log(cells: Cells) -> bool:
    return isinstance(cells.values.get("input"), dict) and at_path(cells.values, BEDROCK_LOG) is not None
