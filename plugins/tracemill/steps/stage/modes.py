"""The mode that a row asks for: the template arguments in which it differs from its source."""

import json
from functools import cache, cached_property
from typing import Any

import msgspec

from tracemill.dataset.records import Script
from tracemill.errors import UsageError
from tracemill.model.arguments import SWITCH_NAMES
from tracemill.model.chat import Chat
from tracemill.model.spec import Mode
from tracemill.model.switch import ABOUT_THINKING, Switch, find_efforts, find_switches
from tracemill.model.template import Unrenderable
from tracemill.recipe import Recipe, Source
from tracemill.sources.rows import BadRow
from tracemill.sources.shapes.found import Argument, Found
from tracemill.sources.shapes.request_fields import refusal

_MOST_MODES = 32  # of one source. Preflight tests each, and the manifest lists them.
_MOST_WORD_CHARS = 20
_NO_ARGUMENTS = ("messages", "tools", "add_generation_prompt", "tokenize")


class RowModes:
    """Works out the modes of one source's rows. A row's own arguments are JSON, and are empty in the source's mode."""

    def __init__(self, chat: Chat, recipe: Recipe, source: Source) -> None:
        self._chat = chat.of(source.label)
        self._recipe = recipe.as_seen_by(source)
        self._given = self._chat.spec.template_kwargs
        self._thinks = self._chat.spec.markers is not None
        self._chats = {"": self._chat}
        self._problem = cache(self._try_mode)
        self._switching = cache(self._to_switch)

    def chat(self, arguments: str) -> Chat:
        """For arguments that `arguments_of` has returned."""
        return self._chats[arguments]

    def mode(self, arguments: str) -> Mode:
        """The mode that a source with these arguments would have. They overrule `model.reasoning` too."""
        own = json.loads(arguments)
        model = self._recipe.model
        reasoning = model.reasoning
        switch = self._switch
        if switch and switch.name in own and (own[switch.name] == switch.off or not reasoning):
            reasoning = None
        model = model.model_copy(update={"template_kwargs": model.template_kwargs | own, "reasoning": reasoning})
        mode = self._chat.work_out_mode(self._recipe.model_copy(update={"model": model}))
        # The recipe may have named markers that the model's files don't show.
        return (
            mode if mode.markers else msgspec.structs.replace(mode, silenced=self._chat.spec.markers or mode.silenced)
        )

    def arguments_of(self, found: Found, script: Script) -> str:
        """Rejects a row that asks for a mode that the model doesn't have."""
        try:
            if found.call.rendered is not None:
                return self._as_rendered(found)
            return self._as_asked(found.call.arguments, script) if found.call.arguments else ""
        except Unrenderable as error:
            raise BadRow(str(error)) from None

    def _as_asked(self, asked: tuple[Argument, ...], script: Script) -> str:
        """An argument without effect on the row's prompt is left out, so that the row keeps its source's mode."""
        changes: dict[str, Any] = {}
        paths = []
        if (deciding := _deciding(asked)) and (switching := self._switching(deciding.thinks, deciding.path)):
            changes |= switching
            paths.append(deciding.path)
        for argument in asked:
            name = self._effort if argument.effort else argument.name
            value = argument.effort or argument.value
            is_overruled = argument.effort and deciding and not deciding.thinks
            if name and not is_overruled and self._has_effect(name, value, self._given | changes, script):
                if not self._is_a_setting(name, value):
                    raise refusal(argument.path, "adds text to the prompt through the chat template")
                changes[name] = value
                paths.append(argument.path)
        arguments = _as_json(changes)
        if problem := self._problem(arguments):
            raise refusal(paths[-1], problem)
        return arguments

    def _as_rendered(self, found: Found) -> str:
        candidates = [""]
        if switch := self._switch:
            candidates.append(_as_json({switch.name: switch.off if self._thinks else switch.on}))
        for arguments in candidates:
            if self._chat.template and not self._problem(arguments):
                chat = self.chat(arguments)
                ids = chat.render(found.messages, found.tools)
                if found.call.rendered in (chat.decode(ids), chat.decode(ids[1:])):  # the server adds a first token
                    return arguments
        raise BadRow(
            "the log has it only as rendered text, and this source's template doesn't give that text. It has a "
            "prefill, or was rendered by another template or with other arguments"
        )

    def _to_switch(self, thinks: bool, path: str) -> dict[str, Any]:
        """The arguments that turn thinking on or off. Empty if it is so already."""
        switch = self._switch
        if switch is None:
            if thinks and not self._thinks:
                raise refusal(path, "asks for thinking, and this model doesn't think")
            if not thinks and self._thinks and self._chat.spec.must_think:
                raise refusal(path, "turns thinking off, and this model's template has no switch for that")
            return {}
        wanted = {switch.name: switch.on if thinks else switch.off}
        if thinks != self._thinks:
            return wanted
        template = self._chat.template
        is_left_to_the_model = (
            template is not None
            and switch.name not in self._given
            and template.greeting(self._given | wanted) != template.greeting(self._given)
        )
        return wanted if is_left_to_the_model else {}

    def _has_effect(self, name: str, value: Any, given: dict[str, Any], script: Script) -> bool:
        if given.get(name) == value:
            return False
        if self._chat.history is None:  # only the server could tell
            return True
        template, shaped = self._chat.history.shaped(script.opening, script.tools)
        if name not in template.names or name in _NO_ARGUMENTS:
            return False
        return template.text(shaped, script.tools, given | {name: value}) != template.text(shaped, script.tools, given)

    def _is_a_setting(self, name: str, value: Any) -> bool:
        """Any other value is the row's own text, which must stay out of the settings and the manifest."""
        if isinstance(value, bool):
            return True
        is_word = isinstance(value, str) and value.isidentifier() and len(value) <= _MOST_WORD_CHARS
        return (is_word or isinstance(value, int)) and bool(ABOUT_THINKING.search(name) or name == self._effort)

    def _try_mode(self, arguments: str) -> str | None:
        """Why no row can have these arguments, or else None."""
        if arguments in self._chats:
            return None
        if len(self._chats) > _MOST_MODES:
            return f"asks for yet another mode, and a source's rows can have {_MOST_MODES}"
        try:
            chat = self._chat.under(self._chat.spec.in_mode(self.mode(arguments)))
            chat.check_template()
        except UsageError as error:
            cause = str(error).replace("model.template_kwargs.", "").rstrip(".")
            return f"asks for a mode that this model doesn't have: {cause}"
        self._chats[arguments] = chat
        return None

    @cached_property
    def _switch(self) -> Switch | None:
        spec = self._chat.spec
        template = self._chat.template
        if template is None:
            return next((Switch(name, on=True, off=False) for name in self._given if name in SWITCH_NAMES), None)
        others = {name: value for name, value in self._given.items() if not ABOUT_THINKING.search(name)}
        return next(iter(find_switches(template, others, self._given, spec.markers or spec.silenced)), None)

    @cached_property
    def _effort(self) -> str | None:
        if self._chat.template is None:
            return "reasoning_effort"
        thinking = {self._switch.name: self._switch.on} if self._switch else {}
        return next(iter(find_efforts(self._chat.template, self._given | thinking)), None)


def _deciding(asked: tuple[Argument, ...]) -> Argument | None:
    """The argument that says whether to think. A switch overrules an effort."""
    saying = [argument for argument in asked if argument.thinks is not None]
    switches = [argument for argument in saying if not argument.effort]
    for other in switches[1:]:
        if other.thinks != switches[0].thinks:
            raise refusal(other.path, f"contradicts `{switches[0].path}`")
    return next(iter(switches or saying), None)


def _as_json(arguments: dict[str, Any]) -> str:
    """Conversations' ids are made with this, so its result must never change."""
    return json.dumps(arguments, sort_keys=True) if arguments else ""
