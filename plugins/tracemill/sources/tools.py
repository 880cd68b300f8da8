"""Tool schemas and tool calls in the many spellings that data sets use, brought to one."""

import json
import re
from typing import Any

from tracemill.model.messages import ToolCall, Tools
from tracemill.sources.cells import parsed
from tracemill.sources.rows import BadRow, without_nulls

_TYPES = {
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("list", "tuple", "set", "array"), "array"),
    **dict.fromkeys(("dict", "object"), "object"),
}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
_LIKE_A_SCHEMA = re.compile("(?!output|response|return).*(param|schema|arg|input|properties)", re.I)
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")


def read_calls(value: Any) -> tuple[ToolCall, ...]:
    items, calls = parsed(value, "a tool call"), []
    for item in items if isinstance(items, list) else [items]:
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
    for item in without_nulls(items if isinstance(items, list) else [items]):
        item = parsed(item, "a tool")
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool has no name")
        parameters = next(filter(None, map(function.get, _SCHEMA_KEYS)), None)
        others = (key for key, value in function.items() if value and _LIKE_A_SCHEMA.match(key))
        if parameters is None and (other := next(others, None)):
            raise BadRow(f"a tool has `{other}` where `parameters` is expected")
        shaped = {
            "name": function["name"],
            "description": str(function.get("description", "")),
            "parameters": _schema(parsed(parameters or {}, "a tool's `parameters`")),
        }
        tools.setdefault(function["name"], {"type": "function", "function": shaped})
    return tuple(tools.values())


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
    nested = kind == "array" and inner and "[" in python_type
    return {"type": kind} | ({"items": {"type": _TYPES.get(inner[0], "string")}} if nested else {})


def _widest(union: re.Match[str]) -> str:
    """One type that holds all of a union's values. Text holds anything."""
    kinds = {_TYPES.get(word, "string") for word in re.findall(r"\w+", union[1]) if word not in ("none", "nonetype")}
    return kinds.pop() if len(kinds) == 1 else "number" if kinds == {"integer", "number"} else "string"
