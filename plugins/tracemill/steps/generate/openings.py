"""Render first turns before they are due, so that sending them costs the event loop little."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from tracemill.dataset.records import Prompt
from tracemill.model.chat import Chat
from tracemill.model.messages import Message
from tracemill.model.template import Unrenderable

Opening = list[int] | None  # without ids, it is rendered when it is sent

# A busy event loop admits one batch in several of its rounds, so small ones let slots idle. But a stop waits for one.
_MOST_PROMPTS, _MOST_TOKENS = 512, 200_000
_TOGETHER = 32  # prompts, for which the tokenizer is locked


def is_long(messages: Iterable[Message]) -> bool:
    """Tokenizing such a prompt would hold up the others, so it gets a thread to itself."""
    return sum(len(message.content) for message in messages) > 10_000


def next_batch(chat: Chat, prompts: Iterator[Prompt]) -> list[Opening]:
    """One for each prompt that it takes. What fails here fails again when it is sent."""
    batch, tokens = list[Opening](), 0
    while len(batch) < _MOST_PROMPTS and tokens < _MOST_TOKENS and (some := list(islice(prompts, _TOGETHER))):
        rendered = _rendered(chat, some) if chat.template else {}
        batch += [rendered.get((prompt.source, prompt.id)) for prompt in some]
        tokens += sum(map(len, rendered.values()))
    return batch


def _rendered(chat: Chat, prompts: list[Prompt]) -> dict[tuple[str, str], list[int]]:
    """By source and id, so that a prompt's samples share one."""
    plain: dict[str, dict[tuple[str, str], tuple[Message, ...]]] = defaultdict(dict)
    found = {}
    for name, prompt in {(p.source, p.id): p for p in prompts if not is_long(p.script.opening)}.items():
        if prompt.script.tools:
            with suppress(Unrenderable):
                found[name] = chat.of(prompt.source).render(prompt.script.opening, prompt.script.tools)
        else:
            plain[prompt.source][name] = prompt.script.opening
    for source, openings in plain.items():
        with suppress(Unrenderable):
            found.update(zip(openings, chat.of(source).render_each([*openings.values()]), strict=True))
    return found
