"""SGLang's own request log, which has up to three lines for each request.

`request.received.openai` has a call to the OpenAI endpoints as it was sent. `request.received` and `request.finished`
have any request after the chat template, and only the second is sure to have it as text.
"""

from collections import deque
from typing import Any

from tracemill.sources.cells import Cells, texts_in
from tracemill.sources.rows import BadRow, NotAPrompt, Unreadable
from tracemill.sources.shapes.found import Call, Found
from tracemill.sources.shapes.messages import read_messages
from tracemill.sources.shapes.transcripts import form_of, read_transcript

_AS_SENT = "request.received.openai"
_RECEIVED = "request.received"
_FINISHED = "request.finished"
_EVENTS = (_AS_SENT, _RECEIVED, _FINISHED)
_OWN_REQUESTS = ("HEALTH_CHECK", "preflight-")  # the server's, and tracemill's
_KEPT_OF_EACH_END = 1024  # characters of a long text, at level 2
_MOST_IN_FLIGHT = 4096
_ENDING_CHARS = 200
_SEARCHED_CHARS = 1000
LOG_ALL = "Start the server with `--log-requests-level 3`"


def is_log_line(values: dict[str, Any]) -> bool:
    return "obj" in values and values.get("event") in _EVENTS and isinstance(values["obj"], dict)


def lacks_a_reply(values: dict[str, Any]) -> bool:
    """Whether this is a log's line other than the one that has the reply to a user's request."""
    return is_log_line(values) and (values["event"] != _FINISHED or str(values.get("rid")).startswith(_OWN_REQUESTS))


class LogLines:
    """Lets one line of each request through."""

    def __init__(self) -> None:
        # A call as it was sent has no id, so its later lines are known by how its last message ends.
        self._endings = deque[str](maxlen=_MOST_IN_FLIGHT)

    def sift(self, values: dict[str, Any]) -> None:
        """Raise NotAPrompt unless this is the line that stands for its request."""
        event = values["event"]
        request = values["obj"]
        if str(values.get("rid")).startswith(_OWN_REQUESTS):
            raise NotAPrompt("health check")
        if event == _AS_SENT and "stream" not in request:  # which each call that generates has
            raise NotAPrompt("not a call to generate")
        if event == _RECEIVED or (event == _FINISHED and self._was_read(request)):
            raise NotAPrompt("repeated log line")
        if event == _AS_SENT and (ending := _ending(request)):
            self._endings.append(ending)

    def _was_read(self, request: dict[str, Any]) -> bool:
        if not request.get("return_text_in_logprobs"):  # the chat and completion endpoints set it
            return False
        end = str(request.get("text"))[-_SEARCHED_CHARS:]
        ending = max((ending for ending in self._endings if ending in end), key=len, default=None)
        if ending is not None:
            self._endings.remove(ending)
        return ending is not None


def _ending(request: dict[str, Any]) -> str:
    turns = request.get("messages")
    last = turns[-1] if isinstance(turns, list) and turns else None
    said = last.get("content") if isinstance(last, dict) else request.get("prompt")
    if isinstance(said, list) and said and isinstance(said[-1], dict):
        said = said[-1].get("text")
    return said.strip()[-_ENDING_CHARS:] if isinstance(said, str) else ""


def read_log_line(cells: Cells) -> Found:
    request = cells.values["obj"]
    if any(map(_is_cut, texts_in([request.get(name) for name in ("messages", "tools", "prompt", "text")]))):
        raise BadRow(f"the log has cut the middle out of its text. {LOG_ALL}")
    cells.open("obj")
    if "obj.messages" in cells.values:
        messages = read_messages(cells.take("obj.messages"), "obj.messages")
        return Found("sglang-log", messages, holder="obj", call=Call(is_request=True))
    if cells.values["event"] == _FINISHED and "text" not in request:
        raise Unreadable(f"this log was written without the prompts. {LOG_ALL}")
    path = cells.first("obj.text", "obj.prompt")
    text = cells.take(path) if path else None
    if not isinstance(text, str):
        raise BadRow("the logged request is not one prompt as text")
    cells.used.add("obj.input_ids")
    form = form_of(text, anywhere=False)
    if form is None or not form.certain:
        raise BadRow("the logged request is a text to be continued, or is in a chat format that can't be read back")
    *messages, reply = read_transcript(text, form)
    if reply.role != "assistant":
        raise BadRow("the logged request doesn't end where the assistant begins")
    return Found("sglang-log", messages, holder="obj", call=Call(is_request=True, rendered=text))


def _is_cut(text: str) -> bool:
    return len(text) == 2 * _KEPT_OF_EACH_END + 3 and text.startswith("...", _KEPT_OF_EACH_END)
