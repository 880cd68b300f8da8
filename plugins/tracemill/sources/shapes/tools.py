"""Tool schemas and tool calls in the many spellings that data sets use, brought to one."""

import json
import re
from typing import Any

from tracemill.model.messages import ToolCall, Tools
from tracemill.sources.cells import parsed
from tracemill.sources.rows import BadRow, plain_name, without_nulls

_TYPES = {
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("list", "tuple", "set", "array"), "array"),
    **dict.fromkeys(("dict", "object"), "object"),
}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_LIKE_A_SCHEMA = re.compile("(?!output|response|return).*(param|schema|arg|input|properties)", re.I)
# Tools that a provider runs or describes itself: Anthropic's have a date in their type, and Gemini's are a key.
_HOSTED_TYPE = re.compile(r"\w+_\d{8}|custom|namespace")
_HOSTED_KEY = re.compile(r"google\w+|codeexecution|urlcontext|retrieval|filesearch|computeruse|systemtool")
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")


def read_calls(value: Any) -> tuple[ToolCall, ...]:
    calls = []
    for item in _listed(parsed(value, "a tool call")):
        function = (item.get("function") or item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no name")
        arguments = parsed(next(filter(None, map(function.get, _ARGUMENT_KEYS)), {}), "a tool call's `arguments`")
        if not isinstance(arguments, dict):
            raise BadRow("a tool call's `arguments` is not an object")
        id_ = str(item.get("call_id") or item.get("id") or "")
        calls.append(ToolCall(id_, function["name"], json.dumps(arguments, ensure_ascii=False, default=str)))
    return tuple(calls)


def read_tools(value: Any) -> Tools:
    """OpenAI's form of each tool. Of two with one name, the first stays."""
    items = parsed(value or [], "`tools`") or []
    tools: dict[str, dict[str, Any]] = {}
    for item in without_nulls(_listed(items)):
        for function in map(_read_function, _functions(parsed(item, "a tool"))):
            tools.setdefault(function["name"], {"type": "function", "function": function})
    return tuple(tools.values())


def _read_function(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict):
        raise BadRow("a tool has no name")
    parameters = next(filter(None, map(function.get, _SCHEMA_KEYS)), None)
    if parameters is None and (kind := _hosted(function)):
        raise BadRow(f"it offers the provider's own tool {kind[:40]}, which has no schema to show the model")
    if not isinstance(function.get("name"), str):
        raise BadRow("a tool has no name")
    if parameters is None:
        for key, value in function.items():
            if value and _LIKE_A_SCHEMA.match(key):
                raise BadRow(f"a tool has `{key}` where `parameters` is expected")
    return {
        "name": function["name"],
        "description": str(function.get("description", "")),
        "parameters": _schema(parsed(parameters or {}, "a tool's `parameters`")),
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _functions(tool: Any) -> list[Any]:
    """What one entry of `tools` declares: usually one function, in Gemini's form several, and for a cache mark none."""
    if not isinstance(tool, dict) or not tool:
        return [tool]
    if tool.get("defer_loading") is True:  # the provider shows it only once a search has found it
        return []
    if "name" in tool or "function" in tool:
        return [tool.get("function", tool)]
    functions: list[Any] = []
    for key, value in tool.items():
        name = plain_name(str(key))
        if name == "functiondeclarations":
            functions += map(_from_gemini, _listed(value))
        elif name == "toolspec" and isinstance(value, dict):
            schema = value.get("inputSchema")
            functions.append(
                {**value, "inputSchema": schema.get("json", schema) if isinstance(schema, dict) else schema}
            )
        elif name != "cachepoint":
            return [tool]
    return functions


def _from_gemini(function: Any) -> Any:
    if isinstance(function, dict) and "parameters" in function:
        return {**function, "parameters": _with_lowercase_types(function["parameters"])}
    return function


def _with_lowercase_types(schema: Any) -> Any:
    """Gemini writes `OBJECT` where JSON Schema has `object`."""
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    if isinstance(kind := schema.get("type"), str):
        changed["type"] = kind.lower()
    if "items" in schema:
        changed["items"] = _with_lowercase_types(schema["items"])
    if isinstance(choices := schema.get("anyOf"), list):
        changed["anyOf"] = list(map(_with_lowercase_types, choices))
    if isinstance(fields := schema.get("properties"), dict):
        changed["properties"] = {name: _with_lowercase_types(field) for name, field in fields.items()}
    return changed


def _hosted(tool: dict[str, Any]) -> str | None:
    """The kind of a tool that the provider runs or describes itself. None for any other tool."""
    kind = tool.get("type")
    if isinstance(kind, str) and (_HOSTED_TYPE.fullmatch(kind) or ("name" not in tool and kind != "function")):
        return kind
    return next((str(key) for key in tool if _HOSTED_KEY.fullmatch(plain_name(str(key)))), None)


def _schema(parameters: Any) -> dict[str, Any]:
    """JSON Schema as it is. BFCL's, with Python's type names, and xLAM's flat map of Python types, turned into it."""
    if not isinstance(parameters, dict):
        raise BadRow("a tool's `parameters` is not an object")
    if parameters.get("type") == "dict":
        return _with_json_types(parameters)
    flat = all(isinstance(spec, dict) and isinstance(spec.get("type"), str) for spec in parameters.values())
    if not flat:
        return parameters
    properties = {name: {**spec, **_json_type(spec["type"])} for name, spec in parameters.items()}
    required = [name for name, spec in parameters.items() if not re.search("optional|default", spec["type"], re.I)]
    return {"type": "object", "properties": properties, "required": required}


def _with_json_types(schema: dict[str, Any]) -> dict[str, Any]:
    changed = dict(schema)
    if isinstance(kind := schema.get("type"), str):
        changed["type"] = _TYPES.get(kind.lower(), kind if kind == "null" else "string")
    if isinstance(items := schema.get("items"), dict):
        changed["items"] = _with_json_types(items)
    if isinstance(fields := schema.get("properties"), dict):
        changed["properties"] = {k: _with_json_types(v) if isinstance(v, dict) else v for k, v in fields.items()}
    return changed


def _json_type(python_type: str) -> dict[str, Any]:
    python_type = re.sub(r"union\[([\w\s,]+)\]", _widest, python_type.lower())
    outer, *inner = [word for word in re.findall(r"[a-z]+", python_type) if word != "optional"] or [""]
    kind = _TYPES.get(outer, "string")
    if kind == "array" and inner and "[" in python_type:
        return {"type": kind, "items": {"type": _TYPES.get(inner[0], "string")}}
    return {"type": kind}


def _widest(union: re.Match[str]) -> str:
    """One type that holds all of a union's values. Text holds anything."""
    kinds = {_TYPES.get(word, "string") for word in re.findall(r"\w+", union[1]) if word not in ("none", "nonetype")}
    if len(kinds) == 1:
        return kinds.pop()
    return "number" if kinds == {"integer", "number"} else "string"
