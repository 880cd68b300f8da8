"""Whether the model can be shown a row's conversation."""

from collections import Counter

from tracemill.dataset.records import Script
from tracemill.model.chat import Chat
from tracemill.model.history import History, TurnOutline, outline_of
from tracemill.model.messages import Message
from tracemill.model.template import Unrenderable
from tracemill.recipe.sampling import Sampling
from tracemill.sources.rows import BadRow

_TOKENS_AROUND_A_MESSAGE = 32


class PromptCheck:
    """Rejects what the model could not be shown. Rendering is slow, so it is done only where in doubt."""

    def __init__(self, chat: Chat, sampling: Sampling, cut_short: Counter[str]) -> None:
        """`cut_short` counts the conversations that will end before their last turn, by the reason."""
        self._chat = chat
        self._sampling = sampling
        self._cut_short = cut_short
        self._templated = chat.spec.template is not None
        self._overhead = len(chat.render([Message("user", "x")])) if self._templated else 0

    def check(self, script: Script) -> None:
        try:
            if self._chat.history:
                self._check_opening(self._chat.history, script)
            has_control = self._check_control_strings(script)
            if not has_control and self._is_ordinary(script) and self._surely_fits(script):
                return
            length = self._prompt_tokens(script)
        except Unrenderable as error:
            raise BadRow(str(error)) from None
        if not self._sampling.cap(length):
            limit = self._sampling.max_total_tokens
            raise BadRow(f"its {length} tokens leave too little room under sampling.max_total_tokens ({limit})")

    def _check_control_strings(self, script: Script) -> bool:
        """Whether the conversation has any. Raises Unrenderable if one can't be encoded as text."""
        control = self._chat.controls.first_said(script.said, script.tools)
        if not control:
            return False
        if not self._templated:
            raise Unrenderable(
                f"it holds the control string {control}, and this model's server can't encode it as text"
            )
        self._chat.render([Message("user", control)])
        return True

    def _is_ordinary(self, script: Script) -> bool:
        roles = [message.role for message in script.opening]
        if script.tools or roles not in (["user"], ["system", "user"]):
            return False
        history = self._chat.history
        return history is None or not any(map(history.may_be_edited, script.opening))

    def _surely_fits(self, script: Script) -> bool:
        """No token is shorter than a byte."""
        most = sum(len(message.content.encode()) + _TOKENS_AROUND_A_MESSAGE for message in script.opening)
        return self._sampling.cap(self._overhead + most) > 0

    def _prompt_tokens(self, script: Script) -> int:
        if self._templated:
            return len(self._chat.render(script.opening, script.tools))
        return sum(len(self._chat.encode(message.content)) for message in script.opening)

    def foresee(self, script: Script) -> None:
        """Count a conversation whose later prompt would lose something. Its earlier turns are still worth having."""
        history = self._chat.history
        thinks = self._chat.spec.markers is not None
        if history is None or not script.follow_ups:
            return
        outline = list(outline_of(script.opening))
        for follow_up in script.follow_ups:
            reply = TurnOutline("assistant", speaks=not follow_up.calls, thinks=thinks, calls=len(follow_up.calls))
            outline += [reply, *outline_of(follow_up.messages)]
        try:
            history.check(tuple(outline), bool(script.tools))
        except Unrenderable as error:
            self._cut_short[str(error)] += 1

    def _check_opening(self, history: History, script: Script) -> None:
        spec = self._chat.spec
        outline = outline_of(script.opening)
        tools = bool(script.tools)
        history.check(outline, tools)
        switch = spec.switch if spec.markers and outline[-1].role == "user" else None
        if switch and not history.heeds(outline, tools, switch.name, switch.off):
            raise Unrenderable(
                f"the model would not be asked to think: its template ignores {switch.name} beside "
                f"{'tools' if tools else 'a system prompt'}. Set `system: drop`; or model.reasoning: true, if your own "
                "prompts ask for thoughts"
            )
