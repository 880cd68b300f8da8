"""Turn a source's conversation into a script: the same, with gaps where the model will speak."""

from collections.abc import Sequence
from itertools import dropwhile, groupby, takewhile

import msgspec

from tracemill.dataset.records import FollowUp, Script
from tracemill.model.messages import Message, ToolCall, call_id
from tracemill.recipe import Source
from tracemill.recipe.presets import BEGIN_MIDWAY
from tracemill.sources.rows import MOST_MESSAGES, BadRow
from tracemill.sources.shapes.found import Found
from tracemill.sources.shapes.messages import Flawed, WorkedExample
from tracemill.wording import counted

# Each turn that the model writes is a request that holds all the turns before it.
MOST_TURNS = 400
MOST_PROMPT_CHARS = 4_000_000  # about a million tokens, and tokenizing takes 170 bytes for each character


def to_script(found: Found, source: Source) -> Script:
    messages = _kept_messages(found, source)
    # The conversation alternates from here: what others say, what the assistant says, and so on.
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role == "assistant")]
    if messages[0].role == "assistant":
        runs.insert(0, [])
    opening = runs[0]
    _require_sound(opening)
    if any(message.role == "tool" for message in opening):
        raise BadRow("a tool result comes before any tool call")
    turns = _turns(found, source)
    given = _given(runs, turns, source)
    _require_few_enough(turns, written=len(runs[::2]) - given, messages=len(messages))

    follow_ups = []
    calls_made = 0
    for number, (replies, others) in enumerate(zip(runs[1::2], runs[2::2], strict=False)):
        is_context = number < given
        if turns == "first" and not is_context:
            break
        # Unless it is context, the model writes this reply. The source's tells only which tools the results answer.
        _require_sound([*replies, *others] if is_context else others)
        if any(isinstance(reply, Flawed) and reply.nameless for reply in replies):
            break
        reply = _one_reply(replies)
        others = _results_first(reply.tool_calls, others)
        if is_context:
            opening += _linked(reply, others, calls_made)
            calls_made += len(reply.tool_calls)
        else:
            follow_ups.append(FollowUp(tuple(others), tuple(call.name for call in reply.tool_calls)))
    script = Script(tuple(opening), tuple(follow_ups), found.tools)
    _require_usable_text(script.said)
    return script


def _kept_messages(found: Found, source: Source) -> list[Message]:
    """The row's messages, with the system prompt that the recipe asks for."""
    messages = [message for message in found.messages if message.role != "system" or message.content.strip()]
    if source.system != "keep":
        messages = [message for message in messages if message.role != "system"]
        if not isinstance(source.system, str):
            messages.insert(0, Message("system", source.system.replace))
    start = next((at for at, message in enumerate(messages) if message.role == "user"), None)
    if start is None:
        raise BadRow("it has no user turn")
    return [message for message in messages[:start] if _opens(message, source)] + messages[start:]


def _require_few_enough(turns: str, written: int, messages: int) -> None:
    if turns == "all" and written > MOST_TURNS:
        raise BadRow(
            f"it has {written:,} turns, over the limit of {MOST_TURNS}; `turns: first` or `turns: last` can use it"
        )
    if turns != "first" and messages > MOST_MESSAGES:
        raise BadRow(f"it has {messages:,} messages, over the limit of {MOST_MESSAGES:,}; `turns: first` can use it")


def _require_usable_text(said: Sequence[Message]) -> None:
    if any(message.role == "user" and not message.content.strip() for message in said):
        raise BadRow("a user turn is empty")
    size = sum(len(message.content) for message in said)
    if size > MOST_PROMPT_CHARS:
        raise BadRow(f"its prompt has {size:,} characters, over the limit of {MOST_PROMPT_CHARS:,}")


def _turns(found: Found, source: Source) -> str:
    return source.turns or ("last" if found.call.is_request else "all")


def _opens(message: Message, source: Source) -> bool:
    """Whether a message before the user's first one stays."""
    if source.preset in BEGIN_MIDWAY:
        return message.role == "system"
    return (
        message.role != "assistant"
        or isinstance(message, Flawed)
        or bool(message.content.strip() or message.tool_calls)
    )


def _given(runs: list[list[Message]], turns: str, source: Source) -> int:
    """How many of the assistant's turns, from the first, are context for the first one that the model writes."""
    if len(runs) < 3:
        return 0
    replies = runs[1:-1:2]
    if turns == "last":
        return len(replies)
    before_the_user = next(at for at, run in enumerate(runs[::2]) if any(message.role == "user" for message in run))
    examples = takewhile(lambda run: isinstance(run[0], WorkedExample), replies[before_the_user:])
    return before_the_user + (0 if source.turns else len(list(examples)))


def _require_sound(messages: list[Message]) -> None:
    for message in messages:
        if isinstance(message, Flawed):
            raise BadRow(message.why)


def answered_chars(found: Found, source: Source) -> int:
    """How many characters the source's assistant wrote in the turns that the model will write."""
    messages = list(dropwhile(lambda message: message.role != "user", found.messages))
    turns = _turns(found, source)
    runs = (run for is_reply, run in groupby(messages, lambda message: message.role == "assistant") if is_reply)
    lengths = [sum(len(m.content) + len(m.reasoning_content or "") for m in run) for run in runs]
    if turns == "last":
        return lengths[-1] if messages[-1].role == "assistant" else 0
    return sum(lengths[:1] if turns == "first" else lengths)


def _one_reply(replies: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(reply.content for reply in replies if reply.content),
        "\n".join(reply.reasoning_content for reply in replies if reply.reasoning_content) or None,
        tuple(call for reply in replies for call in reply.tool_calls),
    )


def _results_first(calls: tuple[ToolCall, ...], others: list[Message]) -> list[Message]:
    """One result for each call, in the calls' order, and then the other messages."""
    results = [message for message in others if message.role == "tool"]
    if len(results) != len(calls):
        has = f"{counted(len(calls), 'tool call')} and {counted(len(results), 'result')}"
        raise BadRow(f"a turn has {has}; `turns: first` can use it")
    by_id = {result.tool_call_id: result for result in results}
    if len(by_id) == len(calls) and set(by_id) == {call.id for call in calls}:
        results = [by_id[call.id] for call in calls]
    return [*(Message("tool", result.content) for result in results), *(m for m in others if m.role != "tool")]


def _linked(reply: Message, others: list[Message], first: int) -> list[Message]:
    """History with our own call ids, since a source's may be missing or repeated."""
    calls = tuple(msgspec.structs.replace(call, id=call_id(first + n)) for n, call in enumerate(reply.tool_calls))
    results = [Message("tool", m.content, tool_call_id=call.id) for call, m in zip(calls, others, strict=False)]
    return [msgspec.structs.replace(reply, tool_calls=calls), *results, *others[len(calls) :]]
