"""Calls to the agent and its answers, as lines of JSON. Only the dataclasses of `_MODULES` can cross."""

from __future__ import annotations

import base64
import json
import threading
from dataclasses import fields, is_dataclass
from typing import Any

from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.launch.agent import claims, control, environment, folder, slurm, survey, weights

PING_SECONDS = 2
SILENT_SECONDS = 30  # after which either end takes the other for lost
ERRORS = {kind.__name__: kind for kind in (TracemillError, FatalError, UsageError)}

_MARK = b"<tracemill>"  # a login script may print to the same stream
_TYPE = "<type>"
_MODULES = (claims, control, environment, folder, slurm, survey, weights)
_TYPES: dict[str, Any] = {
    name: kind for module in _MODULES for name, kind in vars(module).items() if is_dataclass(kind)
}
_TYPES |= {"bytes": lambda text: base64.b64decode(text), "Event": threading.Event}


def encode(message: dict[str, Any]) -> bytes:
    return _MARK + json.dumps(message, default=_plain).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    """None for a line that is not ours, or was cut off."""
    if _MARK not in line or not line.endswith(b"\n"):
        return None
    return dict(json.loads(line.partition(_MARK)[2], object_hook=_typed))


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, threading.Event):
        return {_TYPE: "Event"}
    if isinstance(value, bytes):
        return {_TYPE: "bytes", "text": base64.b64encode(value).decode()}
    assert is_dataclass(value)
    return {_TYPE: type(value).__name__, **{field.name: getattr(value, field.name) for field in fields(value)}}


def _typed(content: dict[str, Any]) -> Any:
    return _TYPES[content.pop(_TYPE)](**content) if _TYPE in content else content
