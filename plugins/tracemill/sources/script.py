"""Turn a source's conversation into a script: the same, with gaps where the model will speak."""

from itertools import groupby

import msgspec

from tracemill.dataset.records import FollowUp, Script
from tracemill.model.messages import Message, ToolCall, Tools, call_id
from tracemill.recipe import Source
from tracemill.sources.messages import Flawed
from tracemill.sources.rows import BadRow

# Each turn that the model writes is a request that holds all the turns before it.
MOST_TURNS, MOST_MESSAGES = 400, 4000
MOST_PROMPT_CHARS = 4_000_000  # about a million tokens, and tokenizing takes 170 bytes for each character


def to_script(messages: list[Message], tools: Tools, source: Source) -> Script:
    messages = [message for message in messages if message.role != "system" or message.content.strip()]
    if source.system != "keep":
        messages = [message for message in messages if message.role != "system"]
        if not isinstance(source.system, str):
            messages.insert(0, Message("system", source.system.replace))
    start = next((at for at, message in enumerate(messages) if message.role == "user"), None)
    if start is None:
        raise BadRow("it has no user turn")
    # Some conversations were cut, and begin with the answer to a question that is gone.
    messages = [message for message in messages[:start] if message.role == "system"] + messages[start:]

    # The conversation alternates from here: what others say, what the assistant says, and so on.
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role == "assistant")]
    opening, follow_ups, history = runs[0], list[FollowUp](), list(runs[0])
    _require_sound(opening)
    if source.turns == "all" and (turns := len(runs[::2])) > MOST_TURNS:
        raise BadRow(
            f"it has {turns:,} turns, over the limit of {MOST_TURNS}; `turns: first` or `turns: last` can use it"
        )
    if source.turns != "first" and len(messages) > MOST_MESSAGES:
        raise BadRow(
            f"it has {len(messages):,} messages, over the limit of {MOST_MESSAGES:,}; `turns: first` can use it"
        )
    made = 0
    for replies, others in zip(runs[1::2], runs[2::2], strict=False) if source.turns != "first" else ():
        # Under `turns: all` the model writes this reply. The source's tells only which tools the results answer.
        _require_sound([*replies, *others] if source.turns == "last" else others)
        if any(isinstance(reply, Flawed) and reply.nameless for reply in replies):
            break
        reply = _one_reply(replies)
        others = _results_first(reply.tool_calls, others)
        follow_ups.append(FollowUp(tuple(others), tuple(call.name for call in reply.tool_calls)))
        if source.turns == "last":
            history += _linked(reply, others, made)
            made += len(reply.tool_calls)
    script = (
        Script(tuple(history), (), tools)
        if source.turns == "last"
        else Script(tuple(opening), tuple(follow_ups), tools)
    )
    said = script.said
    if any(message.role == "user" and not message.content.strip() for message in said):
        raise BadRow("a user turn is empty")
    if any(message.role == "tool" for message in opening):
        raise BadRow("a tool result comes before any tool call")
    if (size := sum(len(message.content) for message in said)) > MOST_PROMPT_CHARS:
        raise BadRow(f"its prompt has {size:,} characters, over the limit of {MOST_PROMPT_CHARS:,}")
    return script


def _require_sound(messages: list[Message]) -> None:
    for message in messages:
        if isinstance(message, Flawed):
            raise BadRow(message.why)


def answered(messages: list[Message], source: Source) -> int:
    """How many characters the source's assistant wrote in the turns that the model will write."""
    runs = (run for is_reply, run in groupby(messages, lambda message: message.role == "assistant") if is_reply)
    lengths = [sum(len(m.content) + len(m.reasoning_content or "") for m in run) for run in runs]
    if source.turns == "last":
        return lengths[-1] if messages[-1].role == "assistant" else 0
    return sum(lengths[:1] if source.turns == "first" else lengths)


def _one_reply(replies: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(reply.content for reply in replies if reply.content),
        next(filter(None, (reply.reasoning_content for reply in replies)), None),
        tuple(call for reply in replies for call in reply.tool_calls),
    )


def _results_first(calls: tuple[ToolCall, ...], others: list[Message]) -> list[Message]:
    """One result for each call, in the calls' order, and then the other messages."""
    results = [message for message in others if message.role == "tool"]
    if len(results) != len(calls):
        raise BadRow(f"a turn has {len(calls)} tool calls and {len(results)} results; `turns: first` can use it")
    by_id = {result.tool_call_id: result for result in results}
    if len(by_id) == len(calls) and set(by_id) == {call.id for call in calls}:
        results = [by_id[call.id] for call in calls]
    return [*(Message("tool", result.content) for result in results), *(m for m in others if m.role != "tool")]


def _linked(reply: Message, others: list[Message], first: int) -> list[Message]:
    """History with our own call ids, since a source's may be missing or repeated."""
    calls = tuple(msgspec.structs.replace(call, id=call_id(first + n)) for n, call in enumerate(reply.tool_calls))
    results = [Message("tool", m.content, tool_call_id=call.id) for call, m in zip(calls, others, strict=False)]
    return [msgspec.structs.replace(reply, tool_calls=calls), *results, *others[len(calls) :]]
