"""A model's Jinja chat template: what it renders, and what it reads."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

import jinja2
from jinja2 import nodes

from tracemill.errors import UsageError
from tracemill.model.time_limit import OutOfTime, compile_limited, time_limit

Shaped = Sequence[dict[str, Any]]  # messages, as templates take them
Arguments = Mapping[str, Any]

# Stands for a user's text in trial renderings. No template holds it, or changes it.
QUESTION = "zq0question"
_AS_IDS = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
_SECONDS = 5  # for one rendering
_MESSAGES_A_SECOND = 50  # some templates look at all the messages for each one


class Unrenderable(Exception):
    """This conversation can't be shown to this model. The message says why."""


class Template:
    def __init__(self, tokenizer: Any, source: str, day: str | None) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self._day = day
        self._jinja = f"{_fixed_clock(day)}{source}" if day else source

    def after(self, prelude: str) -> "Template":
        """This template, with some Jinja before it."""
        return Template(self._tokenizer, prelude + self.source, self._day)

    def text(self, messages: Shaped, tools: Sequence[Any], arguments: Arguments, prompt: bool = True) -> str:
        """`prompt`: end with the header of the model's next turn."""
        return str(self._apply(self._fitted(messages), tools, arguments, add_generation_prompt=prompt, tokenize=False))

    def ids(self, messages: Shaped, tools: Sequence[Any], arguments: Arguments, **options: Any) -> list[int]:
        return list(self._apply(self._fitted(messages), tools, arguments, **options, **_AS_IDS))

    def greeting(self, arguments: Arguments) -> str | None:
        """The prompt for a lone question, or None if the template refuses these arguments."""
        try:
            return self.text([{"role": "user", "content": QUESTION}], (), arguments)
        except Unrenderable:
            return None

    @cached_property
    def names(self) -> set[str]:
        """Every variable that the template reads, its own among them."""
        return {node.name for node in self._tree.find_all(nodes.Name) if node.ctx == "load"}

    @cached_property
    def words(self) -> set[str]:
        """The template's string literals, among which are the values that its arguments may have."""
        return {node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str)}

    @cached_property
    def _tree(self) -> nodes.Template:
        source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", self.source)  # transformers' own tag
        return jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)

    @cached_property
    def takes_parts(self) -> bool:
        """Some vision models' templates print nothing for a message that is a string rather than a list of parts."""

        def shows(content: Any) -> bool:
            try:
                return QUESTION in self._apply([{"role": "user", "content": content}], (), {}, tokenize=False)
            except Unrenderable:
                return False

        return not shows(QUESTION) and shows([{"type": "text", "text": QUESTION}])

    def _fitted(self, messages: Shaped) -> Shaped:
        if not self.takes_parts:
            return messages
        return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def _apply(self, messages: Sequence[Any], tools: Sequence[Any], arguments: Arguments, **options: Any) -> Any:
        seconds = _SECONDS + len(messages) // _MESSAGES_A_SECOND
        try:
            _limit_in_transformers(self._jinja)
            with time_limit(seconds):
                return self._tokenizer.apply_chat_template(
                    list(messages), tools=list(tools) or None, chat_template=self._jinja, **arguments, **options
                )
        except OutOfTime:
            raise UsageError(
                f"The chat template takes over {seconds} s for one prompt. See that each of its loops, and each macro "
                "that calls itself, comes to an end, and name the mended template in model.chat_template."
            ) from None
        except Exception as error:  # templates raise what they like
            raise Unrenderable(f"the chat template refused it: {error}") from None


def _limit_in_transformers(source: str) -> None:
    """transformers takes a template only as text, and caches what it compiles. So we change the template there."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    cached = _compile_jinja_template(source)
    if not hasattr(cached, "is_limited"):
        limited = compile_limited(cached.environment, cached.environment.parse(source))
        vars(cached).update(vars(limited), is_limited=True)


def _fixed_clock(day: str) -> str:
    """Jinja that replaces the template's clock. transformers passes no function in as an argument."""
    codes = ["%-d", "%-m", *(f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyY")]
    filters = "".join(f" | replace('{code}', '{date.fromisoformat(day).strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
