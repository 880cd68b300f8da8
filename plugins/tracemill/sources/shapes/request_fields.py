"""The fields of a call to a model's API, in each provider's spelling. Names are without case and underscores."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from tracemill.sources.cells import Cells, is_empty, structured
from tracemill.sources.rows import BadRow, plain_name
from tracemill.sources.shapes.found import Argument

SYSTEMS = ("system", "systemprompt", "systemmessage", "systeminstruction", "systeminstructions")
SYSTEMS_OF_A_REQUEST = ("instructions", "preamble")
TOOLS = ("tools", "functions", "availabletools")
SAMPLING = frozenset(
    (
        *("temperature", "topp", "topk", "minp", "presencepenalty", "frequencypenalty", "repetitionpenalty"),
        *("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "maxtokencount", "maxgenlen"),
        *("maxtokenstosample", "numpredict", "budgettokens", "stop", "stopsequences", "logitbias"),
    )
)
# Objects whose fields count as the call's own. The names of the second kind mean that only in a request.
_GROUPS = (
    *("generationconfig", "inferenceconfig", "textgenerationconfig", "additionalmodelrequestfields", "toolconfig"),
    *("modelparameters", "optionalparams", "extrabody", "samplingparams", "chattemplatekwargs", "thinkingconfig"),
    *("functioncallingconfig", "outputconfig", "reasoningconfig"),
)
_GROUPS_OF_A_REQUEST = ("config", "options", "parameters", "text", "reasoning", "thinking")
# No data set has a column of these names unless its rows are, or were made by, calls.
OF_A_CALL = frozenset(
    (
        *(*_GROUPS, "responseformat", "previousresponseid", "cachedcontent", "toolchoice", "continuefinalmessage"),
        *("anthropicversion", "calltype", "enablethinking", "guidedjson", "websearchoptions"),
    )
)
_SWITCHES = ("enablethinking", "thinking", "think", "enablereasoning", "reasoning")
_EFFORTS = ("reasoningeffort", "effort", "thinkinglevel", "maxreasoningeffort", "reasoningconfig")
_OTHER_CALLS = re.compile(
    r"(?:/|^a?)(embed(?:dings?|content|_content)?|moderations?|rerank|score|classify|tokenize|ocr|"
    r"images/\w+|audio/\w+|videos|image_generation|transcription|speech)/?$",
    re.I,
)
_RAW_COMPLETION = re.compile(r"(?<!chat)/completions/?$|^a?text_completion$")


class Field(NamedTuple):
    name: str
    path: str
    group: str  # the name of the object that it is in, if that is not the call itself


class _Refusal(NamedTuple):
    why: str
    applies: Callable[[Any], bool] = lambda value: not is_empty(value)
    only_in_requests: bool = False  # elsewhere the name may mean anything


def _kind(value: Any) -> str:
    """The word by which a choice is made: `auto`, `{type: auto}` and `{auto: {}}` are one."""
    if isinstance(value, dict):
        value = value.get("type") or next((key for key, item in value.items() if item is not None), "")
    return "" if is_empty(value) else str(value).lower()


def _is_constrained(value: Any) -> bool:
    if isinstance(value, dict):
        return _kind(value) not in ("", "text")
    return _kind(value) in ("json", "json_object", "json_schema")


def _names_media(value: Any) -> bool:
    return isinstance(value, list) and any(_kind(each) != "text" for each in value)


_FORMAT = "holds the reply to a format, and replies are generated without constraints"
_STORED = "refers to text that only the provider has"
_HOSTED = "has the provider add text that the row lacks"
_REFUSALS = {
    "responseformat": _Refusal(_FORMAT, _is_constrained),
    "responsemimetype": _Refusal(_FORMAT, lambda value: _kind(value) not in ("", "text/plain")),
    **dict.fromkeys(
        ("format", "outputformat", "textformat"), _Refusal(_FORMAT, _is_constrained, only_in_requests=True)
    ),
    **dict.fromkeys(("responseschema", "responsejsonschema", "structuredoutputs", "structuraltag"), _Refusal(_FORMAT)),
    **dict.fromkeys(("guidedjson", "guidedregex", "guidedchoice", "guidedgrammar"), _Refusal(_FORMAT)),
    **dict.fromkeys(("jsonschema", "regex", "ebnf", "grammar"), _Refusal(_FORMAT, only_in_requests=True)),
    **dict.fromkeys(("previousresponseid", "cachedcontent", "promptvariables"), _Refusal(_STORED)),
    "conversation": _Refusal(
        _STORED, lambda value: isinstance(value, str | dict) and bool(value), only_in_requests=True
    ),
    "prompt": _Refusal(_STORED, lambda value: isinstance(value, dict) and "id" in value, only_in_requests=True),
    "websearchoptions": _Refusal(_HOSTED, lambda value: isinstance(value, dict)),
    **dict.fromkeys(("mcpservers", "datasources"), _Refusal(_HOSTED, only_in_requests=True)),
    **dict.fromkeys(
        ("modalities", "responsemodalities"), _Refusal("asks for more than text", _names_media, only_in_requests=True)
    ),
    **dict.fromkeys(
        ("embeddingtypes", "embeddingconfig"), _Refusal("makes it a call for embeddings", only_in_requests=True)
    ),
    "suffix": _Refusal("asks for text to be filled in before it", only_in_requests=True),
}
_TOOL_CHOICES = {("toolchoice", ""), ("functioncall", ""), ("mode", "functioncallingconfig")}
_KNOWN = {*SYSTEMS, *TOOLS, *OF_A_CALL, "model", "modelid", "instructions", "customid", *SAMPLING}


@lru_cache(maxsize=1024)
def _fields_in(paths: tuple[str, ...], holder: str, group: str = "") -> tuple[Field, ...]:
    fields = []
    for path in paths:
        parent, _, name = path.rpartition(".")
        if parent == holder:
            fields.append(Field(plain_name(name), path, group))
    return tuple(fields)


@lru_cache(maxsize=1024)
def known_names(paths: tuple[str, ...], holder: str) -> frozenset[str]:
    """The names of an object's fields that may be a call's. A plain row has none, and needs no closer look."""
    return frozenset(field.name for field in _fields_in(paths, holder) if field.name in _KNOWN)


def fields_of(cells: Cells, holder: str, is_request: bool, group: str = "") -> list[Field]:
    """An object's fields, with those of its groups of settings in the groups' place."""
    fields = []
    for field in _fields_in(tuple(cells.values), holder, group):
        is_group = field.name in _GROUPS or (is_request and field.name in _GROUPS_OF_A_REQUEST)
        if is_group and field.path not in cells.used and cells.open(field.path):
            fields += fields_of(cells, field.path, is_request, field.name)
        else:
            fields.append(field)
    return fields


def refusal(path: str, why: str) -> BadRow:
    return BadRow(f"`{path}` {why}. To use the row without that, set `ignore_columns: [{path}]`")


def refuse_other_calls(cells: Cells) -> None:
    """A batch file's `url`, or a log's `call_type`, may say that the row asks for no reply."""
    for name in ("url", "endpoint", "call_type"):
        target = cells.values.get(name)
        if isinstance(target, str) and (found := _OTHER_CALLS.search(target.partition("?")[0])):
            raise refusal(name, f"makes it a call for {found[1]}, which asks for no reply")


def refuse_raw_completion(cells: Cells) -> None:
    for name in ("url", "call_type"):
        if isinstance(target := cells.values.get(name), str) and _RAW_COMPLETION.search(target):
            raise refusal(name, "makes its prompt a text to be continued, and no turn of a user")


def refuse_what_is_not_honoured(fields: list[Field], cells: Cells, is_request: bool, has_tools: bool) -> list[str]:
    """Reject a row for a field that we can't honour. Returns the paths of such fields whose values ask for nothing."""
    harmless = []
    for name, path, group in fields:
        if path in cells.used or group == "chattemplatekwargs":
            continue
        if (rule := _REFUSALS.get(name)) and (is_request or group or not rule.only_in_requests):
            if rule.applies(structured(cells.values[path])):
                raise refusal(path, rule.why)
            if name not in ("prompt", "conversation"):  # these may still hold text for the model
                harmless.append(path)
        elif name == "toolchoice" or (is_request and (name, group) in _TOOL_CHOICES):
            if has_tools and _kind(structured(cells.values[path])) not in ("", "auto", "validated", "mode_unspecified"):
                raise refusal(path, "decides whether a tool is called, and here the model decides that")
            harmless.append(path)
    return harmless


def argument_in(field: Field, value: Any) -> Argument | None:
    """What a field that is not empty asks of the chat template, if anything."""
    name, path, group = field
    word = value.lower() if isinstance(value, str) else ""
    if isinstance(value, bool) and (name in _SWITCHES or (name, group) == ("enabled", "reasoning")):
        return Argument(path, value, thinks=value)
    if name == "enablethinking" and word in ("true", "false"):  # a CSV has only text
        return Argument(path, value, thinks=word == "true")
    if name == "type" and group in ("thinking", "reasoningconfig") and word in ("enabled", "disabled"):
        return Argument(path, value, thinks=word == "enabled")
    if name == "thinkingbudget" and group == "thinkingconfig" and isinstance(value, int | float) and value >= 0:
        return Argument(path, value, thinks=value > 0)
    if name in _EFFORTS and word == "none":
        return Argument(path, value, thinks=False)
    if name in _EFFORTS and word:
        # Anthropic's effort, in `output_config`, holds with and without thinking.
        return Argument(path, value, thinks=None if group == "outputconfig" else True, effort=word)
    if group == "chattemplatekwargs":
        return Argument(path, value, name=path.rpartition(".")[2])
    return None
